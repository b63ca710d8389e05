"""This module trains a few rows of a frozen embedding or head, such as those of new tokens.

The rows are a separate parameter, which takes the place of the same rows of the weight. The weight
therefore needs no gradient and no optimizer state. Every TP rank holds all the trained rows, and
uses those of its part of the vocabulary.
"""

from collections.abc import Mapping, Sequence
from types import MethodType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from strategies import hooks

ROWS = "lora_rows"  # This parameter has the shape [trained tokens, width].


class TrainedRows(NamedTuple):
    ids: Tensor  # These sorted ids index this rank's part of the weight.
    values: Tensor


def attach(tokens: Mapping[Any, Sequence[int]]) -> None:
    """Gives each module trained rows for its sorted ids. Tied modules share their rows."""
    rows: dict[Tensor, nn.Parameter] = {}
    for module, ids in tokens.items():
        new = nn.Parameter(torch.empty(len(ids), module.weight.shape[1], device="meta"))
        setattr(module, ROWS, rows.setdefault(module.weight, new))
        module.register_buffer("lora_ids", torch.tensor(ids), persistent=False)
        module.first_lora_row = 0
        forward = _look_up if isinstance(module, nn.Embedding) else project
        hooks.replace_forward(module, MethodType(forward, module))


def restrict(module: Any, local: range) -> None:
    """Makes the module use only the rows of these ids, as TP has left it no others."""
    if hasattr(module, ROWS):
        ids = module.lora_ids
        module.first_lora_row = int((ids < local.start).sum())
        module.lora_ids = ids[(ids >= local.start) & (ids < local.stop)] - local.start


def trained_rows(module: Any) -> TrainedRows | None:
    """Returns the rows that take the place of some in this rank's weight, if the module has any."""
    if not hasattr(module, ROWS):
        return None
    ids, first = module.lora_ids, module.first_lora_row
    return TrainedRows(ids, module.lora_rows[first : first + len(ids)])


def project(head: Any, hidden: Tensor) -> Tensor:
    """Returns the logits of a linear head, with or without trained rows."""
    logits = F.linear(hidden, head.weight, head.bias)
    if rows := trained_rows(head):
        bias = None if head.bias is None else head.bias[rows.ids]
        logits[..., rows.ids] = F.linear(hidden, rows.values, bias)
    return logits


def _look_up(embedding: Any, ids: Tensor) -> Tensor:
    """Runs the embedding's own forward on each table, because it may scale what it looks up."""
    forward, rows = type(embedding).forward, trained_rows(embedding)
    assert rows
    frozen = forward(embedding, ids)
    if not len(rows.ids):
        return frozen + rows.values.sum()  # This adds 0, and gives every TP rank a gradient.
    slots = torch.searchsorted(rows.ids, ids.contiguous()).clamp_(max=len(rows.ids) - 1)
    with_rows = object.__new__(type(embedding))
    vars(with_rows).update(vars(embedding), weight=rows.values, padding_idx=None)
    trained = forward(with_rows, slots)
    if embedding.padding_idx is not None:  # A lookup gives the padding token no gradient.
        trained = trained.where((ids != embedding.padding_idx)[..., None], trained.detach())
    return trained.where((rows.ids[slots] == ids)[..., None], frozen)
