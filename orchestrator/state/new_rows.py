"""This module describes the rows of the embedding and the head that belong to added tokens.

The description is a field of the `transformers` config, so it reaches everything that gets that.
"""

from typing import Any, TypedDict

from torch import nn

FIELD = "new_rows"


class NewRows(TypedDict):
    stored: int  # The model's files have this many rows.
    start: int  # The rows from `start` to before `stop` begin as the mean of the earlier rows.
    stop: int
    known: list[int]  # These tokens of `model.new_tokens` existed already, and keep their rows.


def new_rows_of(config: Any) -> NewRows | None:
    return getattr(config.get_text_config(), FIELD, None)


def new_token_ids(config: Any) -> tuple[int, ...]:
    """Returns the ids whose rows must be trained even if the other rows are frozen."""
    rows = new_rows_of(config)
    return tuple(sorted({*rows["known"], *range(rows["start"], rows["stop"])})) if rows else ()


def stored_vocab_size(config: Any) -> int:
    rows = new_rows_of(config)
    return rows["stored"] if rows else config.get_text_config().vocab_size


def vocabulary_tensors(model: Any) -> set[str]:
    """Returns the names of the tensors that have one row for each token."""
    modules = [model.get_input_embeddings(), model.get_output_embeddings()]
    for name, module in model.named_modules():  # Some models embed each token for each layer too.
        if isinstance(module, nn.Embedding) and "embed_tokens" in name:
            modules.append(module)
    size = model.config.get_text_config().vocab_size
    found = {p for module in filter(None, modules) for p in module.parameters() if len(p) == size}
    return {name for name, p in model.named_parameters(remove_duplicate=False) if p in found}
