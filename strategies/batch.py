"""Rows of tokens as a stage takes them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from strategies import IGNORED
from strategies.grid import Grid


@dataclass(frozen=True)
class Documents:
    lengths: tuple[int, ...]
    """Row after row. Padding belongs to the document before it."""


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
    documents: Documents | None = None
    """None where each row is one."""
    targets: Tensor | None = None
    """Their places among this rank's tokens, and their labels. A GPU would be waited for."""
    scale: float = 1.0
    """What the sum of the targets' losses counts in the step."""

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
        if positions.eq(torch.arange(length)).all():
            return cls(ids, None, labels, real)
        starts = [*positions.flatten().eq(0).nonzero()[:, 0].tolist(), positions.numel()]
        lengths = tuple(stop - start for start, stop in pairwise(starts))
        return cls(ids, positions, labels, real, documents=Documents(lengths))

    def for_rank(self, grid: Grid, seed: int, scale: float) -> "MicroBatch":
        """On its GPU. The copies do not wait for the work that is queued there."""
        labels = self.labels.chunk(grid.layout.cp, 1)[grid.position.cp].flatten()
        places = labels.ne(IGNORED).nonzero()[:, 0]
        fields = vars(self) | {"targets": torch.stack([places, labels[places]])}
        moved: dict[str, Any] = {
            name: to_device(value, grid.device)
            for name, value in fields.items()
            if isinstance(value, Tensor)
        }
        return replace(self, seed=seed, scale=scale, **moved)


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor
