"""This module divides replicated state evenly between its ranks, so that each saves a share."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from orchestrator.state import snapshot
from orchestrator.state.shards import TensorShard
from strategies.grid import ParallelDims
from strategies.weights import LocalShard


def assign_writers(
    held: Iterable[tuple[LocalShard, TensorShard]], grid: ParallelDims
) -> list[tuple[TensorShard, bool]]:
    """Splits this rank's shards into parts, and returns each with whether this rank saves it.

    Ranks that hold the same shards split them in the same way, without communicating. So any two
    parts in a layout are equal or disjoint, and exactly one rank saves each.
    """
    by_axes: dict[frozenset[str], list[tuple[LocalShard, TensorShard]]] = defaultdict(list)
    for piece, shard in held:
        by_axes[piece.copies].append((piece, shard))
    parts: list[tuple[TensorShard, bool]] = []
    for pairs in by_axes.values():
        index, count = pairs[0][0].copy_index(grid)
        # The first and the last stage may list their tied weights in different orders.
        shards = sorted((shard for _, shard in pairs), key=lambda s: s.name.partition(".")[2])
        for shard, owner in split_evenly(shards, count):
            parts += [(part, owner == index) for part in shard.in_parts(snapshot.BATCH_BYTES)]
    return parts


def split_evenly(shards: Sequence[TensorShard], count: int) -> Iterator[tuple[TensorShard, int]]:
    """Concatenates the shards and splits them into `count` shares, equal to within one row.

    Yields each part with the index of its share. DCP's planner assigns whole tensors, which is
    uneven with a large embedding. This splits at most `count - 1` tensors, so metadata stays small.
    """
    total, position = max(sum(shard.data.nbytes for shard in shards), 1), 0
    for shard in shards:
        if shard.data.ndim and shard.data.nbytes:
            row, rows, row_bytes = 0, len(shard.data), shard.data[0].nbytes
            while row < rows:
                share = (position + row * row_bytes) * count // total
                share_end = -(-(share + 1) * total // count)
                stop = min(-(-(share_end - position) // row_bytes), rows)
                yield shard.rows(row, stop), share
                row = stop
        else:
            yield shard, min(position * count // total, count - 1)
        position += shard.data.nbytes
