"""A batch of records to tokens. It needs nothing from other batches, so any process may do it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from orchestrator.data import rows
from orchestrator.data.conversation import Conversation
from orchestrator.data.rows import Exchange, Piece, Record, Tokens
from orchestrator.data.tokenizer import Tokenizer
from strategies import IGNORED, UserError

Sample = list[tuple[str, bool]]
"""Stretches of a row's text, and whether each is a target."""


class Encoded(NamedTuple):
    tokens: NDArray[np.int32]
    """An id and a label for each."""
    ends: NDArray[np.int64]
    """Of the documents that end in this batch, counted from its start."""
    counts: Counter[str]
    sample: Sample | None


@dataclass(frozen=True)
class Encoder:
    tokenizer: Tokenizer
    vocabulary: int
    seq_len: int
    text_field: str
    reads_masks: bool = True

    def __call__(self, records: Sequence[Record]) -> Encoded:
        documents = [rows.document(record, self.text_field, self.reads_masks) for record in records]
        texts = iter(self.tokenizer.encode([d for d in documents if isinstance(d, Piece)]))
        kept: list[Tokens] = []
        counts: Counter[str] = Counter()
        ends, length, sample = [], 0, None
        for record, document in zip(records, documents, strict=True):
            closes = not isinstance(document, Piece) or document.closes
            counts["rows"] += closes
            if isinstance(document, Piece):
                tokens = Tokens(ids := next(texts), ids)
            elif isinstance(document, Tokens | None):
                tokens = document or Tokens([], [])
            else:
                tokens = self._dialogue(document, record.origin, counts)
                sample = sample or self._sample(tokens)
            self._check_range(tokens, record.origin)
            counts["targets"] += (targets := _targets(tokens))
            counts["without_target"] += closes and not targets
            kept.append(tokens)
            length += len(tokens.ids)
            if closes and tokens.ids:
                ends.append(length)
        return Encoded(_columns(kept, length), np.array(ends, "<i8"), counts, sample)

    def _dialogue(self, said: Exchange | Conversation, origin: str, counts: Counter[str]) -> Tokens:
        """Cut to a sequence. Nothing, if no target is left."""
        conversation = said.conversation if isinstance(said, Exchange) else said
        if not conversation.taught:
            return Tokens([], [])
        if isinstance(said, Exchange) and not self.tokenizer.own_template:
            pieces = Piece(said.prompt, closes=False), Piece(said.answer, opens=False)
            prompt, answer = self.tokenizer.encode(pieces)
            ids, labels = prompt + answer, [IGNORED] * len(prompt) + answer
        else:
            counts["conversations"] += 1
            try:
                ids, labels = self.tokenizer.template.encode(conversation)
                counts["shortened"] += self.tokenizer.template.loses_something(conversation)
            except UserError as error:
                raise UserError(f"{origin}: {error}") from None
        counts["cut"] += len(ids) > self.seq_len
        tokens = Tokens(ids[: self.seq_len], labels[: self.seq_len])
        return tokens if _targets(tokens) else Tokens([], [])

    def _sample(self, tokens: Tokens) -> Sample:
        stretches = groupby(zip(*tokens, strict=True), lambda pair: pair[1] != IGNORED)
        decode = self.tokenizer.library.decode
        return [(decode([token for token, _ in pairs]), taught) for taught, pairs in stretches]

    def _check_range(self, tokens: Tokens, origin: str) -> None:
        used = {0, *tokens.ids}
        if tokens.labels is not tokens.ids:
            used |= {*tokens.labels} - {IGNORED}
        for token in (min(used), max(used)):
            if not 0 <= token < self.vocabulary:
                raise UserError(
                    f"{origin} has the token id {token}, but the model's ids run from 0 to "
                    f"{self.vocabulary - 1}. Use the tokenizer that belongs to the model."
                )


def _columns(kept: list[Tokens], length: int) -> NDArray[np.int32]:
    ids = labels = np.fromiter(chain(*(tokens.ids for tokens in kept)), "<i4", length)
    if any(tokens.labels is not tokens.ids for tokens in kept):
        labels = np.fromiter(chain(*(tokens.labels for tokens in kept)), "<i4", length)
    return np.stack([ids, labels], 1)


def _targets(tokens: Tokens) -> int:
    if tokens.labels is tokens.ids:
        return max(len(tokens.ids) - 1, 0)
    return len(following := tokens.labels[1:]) - following.count(IGNORED)
