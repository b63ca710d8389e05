"""The ranks of a layout, and the groups in which they talk."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from datetime import timedelta
from math import gcd
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from strategies.layout import Layout, Position

TIMEOUT = timedelta(minutes=30)
# torch 2.13 has renamed these two.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


@dataclass(frozen=True)
class Group:
    """Some ranks, as one of them sees them. Tensors are joined and split along dimension 0."""

    ranks: tuple[int, ...]
    index: int
    process_group: Any
    axis: str = ""

    @property
    def size(self) -> int:
        return len(self.ranks)

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Sums in place."""
        dist.all_reduce(tensor, group=self.process_group)
        return tensor

    def all_gather(self, tensor: Tensor) -> Tensor:
        whole = tensor.new_empty(self.size * len(tensor), *tensor.shape[1:])
        _all_gather(whole, tensor, group=self.process_group)
        return whole

    def reduce_scatter(self, tensor: Tensor) -> Tensor:
        mine = tensor.new_empty(len(tensor) // self.size, *tensor.shape[1:])
        _reduce_scatter(mine, tensor, group=self.process_group)
        return mine

    def all_to_all(self, tensor: Tensor, send: list[int], receive: list[int]) -> Tensor:
        """Sends `send[i]` rows to member `i`, and receives `receive[i]` rows from it."""
        result = tensor.new_empty(sum(receive), *tensor.shape[1:])
        dist.all_to_all_single(result, tensor, receive, send, group=self.process_group)
        return result


Partition = tuple[tuple[int, ...], ...]


def partitions(layout: Layout) -> dict[str, Partition]:
    """For each axis, the sets of ranks that talk along it. Ranks with equal keys form a set."""
    # The members of a CP group hold the same weights, so ZeRO counts them as replicas.
    shard = layout.shard * layout.cp if layout.zero else 1
    expert_shard = shard // gcd(layout.shard, layout.ep)

    def replica(p: Position) -> int:
        return p.dp * layout.cp + p.cp

    def expert_replica(p: Position) -> int:
        return p.dp // layout.ep * layout.cp + p.cp

    keys: dict[str, Callable[[Position], Hashable]] = {
        "world": lambda p: 0,
        "pp": lambda p: p._replace(pp=0),
        "ends": lambda p: p._replace(pp=p.pp % max(layout.pp - 1, 1)),
        "tp": lambda p: p._replace(tp=0),
        "cp": lambda p: p._replace(cp=0),
        "ep": lambda p: p._replace(dp=p.dp // layout.ep),
        "shard": lambda p: (p.pp, p.tp, replica(p) // shard),
        "replicate": lambda p: (p.pp, p.tp, replica(p) % shard),
        "expert_shard": lambda p: (p.pp, p.tp, p.dp % layout.ep, expert_replica(p) // expert_shard),
        "expert_replicate": lambda p: (
            p.pp,
            p.tp,
            p.dp % layout.ep,
            expert_replica(p) % expert_shard,
        ),
    }

    def neighbours(count: int) -> Callable[[Position], Hashable]:
        return lambda p: p._replace(tp=p.tp // count)

    # Neighbours in a TP group hold the same KV head when there are too few to go round.
    keys |= {f"tp/{n}": neighbours(n) for n in range(2, layout.tp + 1) if layout.tp % n == 0}

    def sets(key: Callable[[Position], Hashable]) -> Partition:
        found = defaultdict(list)
        for rank in range(layout.gpus):
            found[key(layout.position(rank))].append(rank)
        return tuple(map(tuple, found.values()))

    return {axis: sets(key) for axis, key in keys.items()}


@dataclass(frozen=True)
class Grid:
    """One rank's place in a layout: `grid["tp"]` is its TP group."""

    layout: Layout
    rank: int
    device: torch.device
    groups: dict[str, Group]

    @classmethod
    def form(cls, layout: Layout, device: torch.device) -> "Grid":
        """Every rank of the default process group calls this together."""
        rank = dist.get_rank()
        formed: dict[Partition, Group] = {}
        axes = partitions(layout)
        for partition in dict.fromkeys(axes.values()):
            mine, _ = dist.new_subgroups_by_enumeration(list(map(list, partition)), timeout=TIMEOUT)
            ranks = next(ranks for ranks in partition if rank in ranks)
            formed[partition] = Group(ranks, ranks.index(rank), mine)
        groups = {axis: replace(formed[sets], axis=axis) for axis, sets in axes.items()}
        return cls(layout, rank, device, groups)

    @property
    def position(self) -> Position:
        return self.layout.position(self.rank)

    def __getitem__(self, axis: str) -> Group:
        return self.groups[axis]
