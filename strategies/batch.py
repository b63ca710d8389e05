"""Rows of tokens as a stage takes them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from strategies import IGNORED
from strategies.compiler_internals import mark_dynamic
from strategies.grid import Grid

MIN_BUCKET = 128


@dataclass(frozen=True)
class Documents:
    """Where the documents of a micro-batch begin and end. Padding belongs to the one before it."""

    positions: Tensor
    """Shape [rows, tokens]: each token's index in its document."""
    cu_seqlens: Tensor
    """Shape [documents + 1], in int32: the bounds among the tokens of all rows, laid end to end."""
    max_seqlen: Tensor
    """Shape [length of the longest document, 0]. A compiled layer would recompile for each new
    value of an int, whereas a tensor's size can be dynamic."""
    seq_len: int
    """No row of the run is longer than this, apart from its padding."""
    packed: bool
    """If it is false, each row is one document."""
    flash: bool = False
    """Whether FlashAttention runs on this device and in this dtype."""

    @classmethod
    def of(cls, positions: Tensor, seq_len: int, *, packed: bool) -> "Documents":
        starts = positions.flatten().eq(0).nonzero()[:, 0]
        bounds = F.pad(starts, (0, 1), value=positions.numel()).int()
        longest = max(int(bounds.diff().max()), 2)  # torch.compile specialises on sizes below 2.
        return cls(positions, bounds, torch.empty(longest, 0), seq_len, packed)

    def to(self, device: torch.device) -> "Documents":
        return replace(
            self,
            positions=to_device(self.positions, device),
            cu_seqlens=mark_dynamic(to_device(self.cu_seqlens, device)),
            max_seqlen=mark_dynamic(torch.empty_like(self.max_seqlen, device=device)),
        )

    def with_flash(self, flash: bool) -> "Documents":
        return replace(self, flash=flash)


@dataclass(frozen=True)
class MicroBatch:
    """`labels[r, t]` is what follows `ids[r, t]`, or -100 where nothing counts."""

    ids: Tensor
    documents: Documents
    labels: Tensor
    real: Tensor
    """False on padding."""
    seed: int = 0
    """For dropout."""
    targets: Tensor | None = None
    """Shape [2, n]: the flat index and the label of each target token on this rank. It is built on
    the CPU, because `nonzero()` on a GPU forces a sync."""
    scale: float = 1.0
    """What the sum of the targets' losses counts in the step."""

    @classmethod
    def padded(
        cls,
        rows: Sequence[Sequence[Any]],
        multiple: int,
        limit: int,
        *,
        packed: bool = False,
        min_length: int = 2,
    ) -> "MicroBatch":
        """From rows of ids, positions and labels, or from none. No position reaches `limit`.

        Padding goes at the end, where causal attention keeps it out of sight, up to the `multiple`
        that holds the longest row. With `packed`, rows are treated as packed even if none is.
        """
        length = -(-max([min_length, *(len(ids) for ids, _, _ in rows)]) // multiple) * multiple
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
        packed = packed or not positions.eq(torch.arange(length)).all()
        return cls(ids, Documents.of(positions, limit, packed=packed), labels, real)

    @property
    def positions(self) -> Tensor | None:
        """None where they simply count up, and the model is left to number them in its own way."""
        return self.documents.positions if self.documents.packed else None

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
        documents = self.documents.to(grid.device)
        return replace(self, seed=seed, scale=scale, documents=documents, **moved)


def bucket(length: int) -> int:
    """Rounds a length up to one of four in each doubling: 512, 640, 768, 896, 1,024 and so on.

    cuDNN builds a plan for each new length, so a run should have few of them.
    """
    step = max(2 ** ((length - 1).bit_length() - 3), MIN_BUCKET)
    return int(-(-length // step) * step)


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor
