"""This module compares checksums of the weights and optimizer state that several ranks hold.

Ranks that apply the same all-reduced gradient to the same shard keep equal bits. So a difference
shows a wrong optimizer update, a wrong all-reduce, or a bit that has flipped in memory.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from hashlib import blake2b
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from orchestrator.engine.guards.devices import device_kind
from orchestrator.engine.trainer import Trainer
from orchestrator.optim.params import frozen_shards
from orchestrator.state.shards import TensorShard
from orchestrator.state.snapshot_index import ShardMetadata
from strategies.grid import ParallelDims
from strategies.weights import LocalShard

INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
DIGEST_BYTES = 6  # The all-gather carries float64 values, which hold 53 bits exactly.
NO_KEY = -1


class _Copies(NamedTuple):
    exact: frozenset[str]  # The ranks along these axes must hold the same bits.
    inexact: frozenset[str]  # The copies along these axes may differ by rounding.


class Mismatch(NamedTuple):
    ranks: tuple[int, ...]  # These ranks differ from a majority of the copies.
    suspects: tuple[int, ...] = ()  # Without a majority, some of these ranks are wrong.


def compare_replicas(trainer: Trainer) -> Mismatch | None:
    """Returns None if all copies agree. All ranks call this together, and get the same result."""
    local = _checksums(trainer)
    if not (most := round(max(trainer.all_gather_scalars(len(local))[0]))):
        return None
    padded = [*local.items(), *[(NO_KEY, 0)] * (most - len(local))]
    gathered = trainer.all_gather_scalars(*chain.from_iterable(padded))
    copies: dict[float, dict[int, float]] = defaultdict(dict)
    for keys, checksums in zip(gathered[::2], gathered[1::2], strict=True):
        for rank, (key, checksum) in enumerate(zip(keys, checksums, strict=True)):
            copies[key][rank] = checksum
    disputed = [by_rank for by_rank in copies.values() if len(set(by_rank.values())) > 1]
    if odd := {*chain.from_iterable(map(_odd_ranks, disputed))}:
        return Mismatch(tuple(sorted(odd)))
    return Mismatch((), tuple(sorted({*chain.from_iterable(disputed)}))) if disputed else None


def _odd_ranks(checksums: dict[int, float]) -> list[int]:
    ((usual, count),) = Counter(checksums.values()).most_common(1)
    has_majority = 2 * count > len(checksums)
    return [rank for rank, checksum in checksums.items() if has_majority and checksum != usual]


def _checksums(trainer: Trainer) -> dict[int, int]:
    """Maps a key to a checksum for each set of shards that have copies along the same axes.

    Two ranks have the same key exactly if those shards must be equal on them.
    """
    grid, sums = trainer.grid, defaultdict[_Copies, dict[ShardMetadata, Tensor]](dict)
    for copies, shard in _shards(trainer):
        if copies.exact:
            sums[copies][shard.metadata] = _sum_of_bits(shard.data)
    processors = [device_kind(grid.device)]  # Another kind may round the update differently.
    if grid.layout.offload != "none":
        processors.append(device_kind(torch.device("cpu")))
    checksums = {}
    for copies, by_shard in sums.items():
        shards, place = sorted(by_shard), [grid[axis].index for axis in sorted(copies.inexact)]
        values = torch.stack([by_shard[shard].to(grid.device) for shard in shards]).tolist()
        checksums[_digest(shards, place, processors)] = _digest(values)
    return checksums


def _shards(trainer: Trainer) -> Iterator[tuple[_Copies, TensorShard]]:
    """Yields the shards of the weights, frozen ones included, and of the optimizer's state."""
    grid = trainer.grid
    may_drift = grid.device.type != "cpu" or bool(trainer.spec.kernels.compile)
    trained = {
        (shard.name, shard.offset): _copies_of(piece, grid, may_drift=may_drift)
        for param in trainer.param_states
        for piece, shard in param.shards(optimizer=True)
    }
    for shard in trainer.state_shards():  # This releases each shard that is offloaded to disk.
        if copies := trained.get((shard.name, shard.offset)):
            yield copies, shard
    for weight in trainer.frozen_weights:
        for piece, shard in zip(weight.pieces, frozen_shards(weight), strict=True):
            # A frozen shard is equal on every rank that has it, but does not record its replicas.
            if grid["world"].size > 1:
                yield _Copies(piece.copies | {"world"}, frozenset()), shard


def _copies_of(piece: LocalShard, grid: ParallelDims, *, may_drift: bool) -> _Copies:
    """With `may_drift`, copies count as exact only if they get the same bits as their gradient."""
    axes = exact = frozenset(axis for axis in piece.copies if grid[axis].size > 1)
    if may_drift:
        if large := [axis for axis in piece.partial if grid[axis].size > 2]:
            # This all-reduce comes last, and each replica's NCCL ring may add in another order.
            exact = frozenset({max(large)})
        elif "tp" not in piece.partial:
            # Each TP rank computes the whole gradient, with atomic additions or tuned kernels.
            exact = axes - {"tp"}
    return _Copies(exact, axes - exact)


def _sum_of_bits(tensor: Tensor) -> Tensor:
    """Sums the elements as integers that wrap around, so that any one flipped bit changes the sum.

    The result does not depend on the order of the additions. A wider sum would copy the tensor.
    """
    bits = tensor.view(INTEGERS[tensor.element_size()])
    return bits.sum(dtype=bits.dtype).long()


def _digest(*values: object) -> int:
    return int.from_bytes(blake2b(repr(values).encode(), digest_size=DIGEST_BYTES).digest())
