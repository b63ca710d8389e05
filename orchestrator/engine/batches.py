"""Slicing the global batch into this replica's micro-batches."""

import zlib
from collections.abc import Sequence

from orchestrator.data.sequences import Row
from strategies.batch import MicroBatch
from strategies.grid import Grid
from strategies.layout import portion


def micro_batches(rows: Sequence[Row], grid: Grid, seq_len: int, seed: str) -> list[MicroBatch]:
    """Every replica gets the same number, as their collectives must pair up. One may be empty."""
    layout, position = grid.layout, grid.position
    own = [rows[number] for number in portion(len(rows), layout.dp, position.dp)]
    most = -(-len(rows) // layout.dp)
    batches = []
    for start in range(0, most, layout.micro_batch):
        batch = MicroBatch.padded(own[start : start + layout.micro_batch], layout.slices, seq_len)
        dropout = zlib.crc32(f"{seed} {position.dp} {position.cp} {start}".encode())
        batches.append(batch.to(grid.device, dropout))
    return batches
