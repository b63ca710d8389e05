"""Slicing the global batch into this replica's micro-batches."""

import zlib
from collections.abc import Sequence
from typing import NamedTuple

from orchestrator.data.sequences import Row, Sequences
from orchestrator.engine.job import Job
from strategies.batch import MicroBatch
from strategies.grid import Grid
from strategies.layout import portion


class Step(NamedTuple):
    """All that a step needs of the data."""

    batches: list[MicroBatch]
    rows: int
    """Of the global batch, as are the next two."""
    tokens: int
    targets: int


def rows_of_step(
    job: Job, sequences: Sequences, grid: Grid, number: int, loss_scale: float
) -> Step:
    train = job.config.train
    rows = sequences.batch(number, train.global_batch, train.seed)
    tokens, targets = sum(len(row.ids) for row in rows), sum(row.targets for row in rows)
    batches = micro_batches(
        rows, grid, job.seq_len, f"{train.seed} {number}", loss_scale / max(targets, 1)
    )
    return Step(batches, len(rows), tokens, targets)


def micro_batches(
    rows: Sequence[Row], grid: Grid, seq_len: int, seed: str, scale: float = 1.0
) -> list[MicroBatch]:
    """Every replica gets the same number, as their collectives must pair up. One may be empty."""
    layout, position = grid.layout, grid.position
    own = [rows[number] for number in portion(len(rows), layout.dp, position.dp)]
    most = -(-len(rows) // layout.dp)
    batches = []
    for start in range(0, most, layout.micro_batch):
        batch = MicroBatch.padded(own[start : start + layout.micro_batch], layout.slices, seq_len)
        dropout = zlib.crc32(f"{seed} {position.dp} {position.cp} {start}".encode())
        batches.append(batch.for_rank(grid, dropout, scale))
    return batches
