"""Rows of tokens as a stage takes them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from strategies import IGNORED


@dataclass(frozen=True)
class MicroBatch:
    """`labels[r, t]` is what follows `ids[r, t]`, or -100 where nothing counts."""

    ids: Tensor
    positions: Tensor | None
    """None where they simply count up, and the model is left to number them in its own way."""
    labels: Tensor
    real: Tensor
    """False on padding."""
    seed: int = 0
    """For dropout."""

    @classmethod
    def padded(cls, rows: Sequence[Sequence[Any]], multiple: int, limit: int) -> "MicroBatch":
        """From rows of ids, positions and labels, or from none. No position reaches `limit`.

        Padding goes at the end, where causal attention keeps it out of sight, up to the `multiple`
        that holds the longest row.
        """
        length = -(-max([2, *(len(ids) for ids, _, _ in rows)]) // multiple) * multiple
        ids = torch.zeros(max(len(rows), 1), length, dtype=torch.long)
        positions, labels, real = ids + torch.arange(length), ids + IGNORED, ids.bool()
        for number, row in enumerate(rows):
            end = len(row[0])
            for whole, part in zip((ids, positions, labels), row, strict=True):
                whole[number, :end] = torch.as_tensor(part)
            real[number, :end] = True
            # Counting on, so that padding is not taken for another document and given a mask.
            positions[number, end:] -= end - 1 - positions[number, end - 1]
        positions %= limit
        return cls(
            ids, None if positions.eq(torch.arange(length)).all() else positions, labels, real
        )

    def to(self, device: torch.device, seed: int) -> "MicroBatch":
        moved: dict[str, Any] = {
            name: value.to(device)
            for name, value in vars(self).items()
            if isinstance(value, Tensor)
        }
        return replace(self, seed=seed, **moved)
