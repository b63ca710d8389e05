"""Slicing the global batch into this replica's micro-batches."""

import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from orchestrator.data.sequences import Row, Sequences, document_lengths
from orchestrator.engine.job import Job
from strategies.batch import MicroBatch, bucket
from strategies.grid import Grid
from strategies.kernels.options import KernelOptions
from strategies.layout import portion


class Step(NamedTuple):
    """All that a step needs of the data."""

    batches: list[MicroBatch]
    rows: int
    """Of the global batch, as are the next three."""
    tokens: int
    targets: int
    lengths: NDArray[np.int64]
    """Of each document."""


def rows_of_step(
    job: Job,
    sequences: Sequences,
    grid: Grid,
    kernels: KernelOptions,
    number: int,
    loss_scale: float,
) -> Step:
    train = job.config.train
    rows = sequences.batch(number, train.global_batch, train.seed)
    tokens, targets = sum(len(row.ids) for row in rows), sum(row.targets for row in rows)
    seed, scale = f"{train.seed} {number}", loss_scale / max(targets, 1)
    batches = micro_batches(rows, grid, kernels, job.seq_len, seed, scale)
    return Step(batches, len(rows), tokens, targets, document_lengths(rows))


def micro_batches(
    rows: Sequence[Row],
    grid: Grid,
    kernels: KernelOptions,
    seq_len: int,
    seed: str,
    scale: float = 1.0,
) -> list[MicroBatch]:
    """Every replica gets the same number, as their collectives must pair up. One may be empty."""
    layout, position = grid.layout, grid.position
    own = [rows[number] for number in portion(len(rows), layout.dp, position.dp)]
    most = -(-len(rows) // layout.dp)
    batches = []
    for start in range(0, most, layout.micro_batch):
        some = own[start : start + layout.micro_batch]
        batch = MicroBatch.padded(
            some,
            layout.slices,
            seq_len,
            packed=kernels.packed and kernels.fused_attention,
            min_length=_padded_length(some, grid, kernels, seq_len),
        )
        dropout = zlib.crc32(f"{seed} {position.dp} {position.cp} {start}".encode())
        batches.append(batch.for_rank(grid, dropout, scale))
    return batches


def _padded_length(rows: Sequence[Row], grid: Grid, kernels: KernelOptions, seq_len: int) -> int:
    """Keeps the shapes few where each new one costs a compilation or a plan of cuDNN."""
    longest = max([2, *(len(row.ids) for row in rows)])
    # Only the check of fused attention has shown that padding leaves this model's numbers alone.
    if not kernels.fused_attention or (grid.device.type == "cpu" and not kernels.compile):
        return longest
    return seq_len if kernels.packed and kernels.compile else min(bucket(longest), seq_len)
