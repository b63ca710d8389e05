"""This module defines what the ranks need in order to write the answers of `log.samples`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

ANSWER_IDS = "sample_answer_ids"
"""An evaluation's metrics carry the answers to the driver under this name."""


class Prompt(NamedTuple):
    ids: tuple[int, ...]
    text: str  # This is shown to the user.
    expected: str | None = None  # A held-out prompt has the answer that the data gives.


@dataclass(frozen=True)
class Sampling:
    prompts: tuple[Prompt, ...]
    max_tokens: int  # This limits an answer.
    max_length: int  # This limits a prompt and its answer together.
    stop_ids: frozenset[int]
    logits_processors: tuple[Any, ...] = ()
    may_cache: bool = False  # If true, a KV cache gives this model's logits.

    def as_text(
        self, answers: Sequence[list[int]], decode: Callable[[list[int]], Any]
    ) -> list[dict[str, Any]]:
        """Returns the `samples` of a line of samples.jsonl. An answer's end token is left out."""
        texts = (decode(ids[:-1] if ids[-1] in self.stop_ids else ids) for ids in answers)
        return [
            {"prompt": prompt.text, "answer": text, "expected": prompt.expected}
            for prompt, text in zip(self.prompts, texts, strict=True)
        ]
