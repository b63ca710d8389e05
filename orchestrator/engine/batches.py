"""Slicing the global batch into this replica's micro-batches."""

import zlib
from collections.abc import Sequence

import numpy as np
import torch

from orchestrator.data.files import IGNORED
from orchestrator.data.sequences import Row
from strategies.grid import Grid
from strategies.layout import portion
from strategies.stage import MicroBatch


def micro_batches(rows: Sequence[Row], grid: Grid, seed: str) -> list[MicroBatch]:
    """Every replica gets the same number, as their collectives must pair up. One may be empty."""
    layout, position = grid.layout, grid.position
    own = [rows[number] for number in portion(len(rows), layout.dp, position.dp)]
    most = -(-len(rows) // layout.dp)
    return [
        _padded(own[start : start + layout.micro_batch], grid, f"{seed} {position.dp} {start}")
        for start in range(0, most, layout.micro_batch)
    ]


def _padded(rows: Sequence[Row], grid: Grid, seed: str) -> MicroBatch:
    """Padded at the end to the longest row, where causal attention keeps it out of sight."""
    longest = max([2, *(len(row.ids) for row in rows)])
    shape = (max(len(rows), 1), longest)
    ids, labels, real = np.zeros(shape, int), np.full(shape, IGNORED), np.zeros(shape, bool)
    positions = np.tile(np.arange(longest), (shape[0], 1))
    for number, row in enumerate(rows):
        end = len(row.ids)
        ids[number, :end], labels[number, :end], real[number, :end] = row.ids, row.labels, True
        positions[number, :end] = row.positions
        # Counting on, so that padding is not taken for another document, which would need a mask.
        positions[number, end:] -= end - 1 - row.positions[-1]
    arrays = {"ids": ids, "positions": positions, "labels": labels, "real": real}
    tensors = {name: torch.from_numpy(array).to(grid.device) for name, array in arrays.items()}
    return MicroBatch(**tensors, seed=zlib.crc32(seed.encode()))
