"""This module runs the ranks of a layout as threads, so that a check needs no cluster."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from strategies.grid import Group, ParallelDims, group_ranks
from strategies.layout import Layout

TIMEOUT_SECONDS = 60
T = TypeVar("T")


class ThreadRendezvous:
    def __init__(self, size: int) -> None:
        self.barrier = threading.Barrier(size, timeout=TIMEOUT_SECONDS)
        self._slots: list[list[Tensor]] = [[] for _ in range(size)]

    def exchange(self, index: int, parts: list[Tensor]) -> list[list[Tensor]]:
        """Waits for all threads of the group, and returns the `parts` of each in group order."""
        self._slots[index] = [part.detach().clone() for part in parts]
        self.barrier.wait()
        all_parts = list(self._slots)
        self.barrier.wait()
        return all_parts


@dataclass(frozen=True)
class _ThreadGroup(Group):
    def _gather_list(self, tensor: Tensor) -> list[Tensor]:
        return [parts[0] for parts in self.process_group.exchange(self.index, [tensor])]

    def all_reduce(self, tensor: Tensor) -> Tensor:
        return tensor.copy_(torch.stack(self._gather_list(tensor)).sum(0))

    def all_gather(self, tensor: Tensor) -> Tensor:
        return torch.cat(self._gather_list(tensor))

    def reduce_scatter(self, tensor: Tensor) -> Tensor:
        return self.all_reduce(tensor.clone()).chunk(self.size)[self.index]

    def all_to_all(self, tensor: Tensor, send: list[int], receive: list[int]) -> Tensor:
        all_parts = self.process_group.exchange(self.index, list(tensor.split(send)))
        return torch.cat([parts[self.index] for parts in all_parts])


def thread_grids(layout: Layout) -> list[ParallelDims]:
    """Returns a `ParallelDims` for each rank, whose collectives run between threads."""
    axes = group_ranks(layout)
    rendezvous = {
        ranks: ThreadRendezvous(len(ranks)) for partition in axes.values() for ranks in partition
    }

    def grid(rank: int) -> ParallelDims:
        groups: dict[str, Group] = {
            axis: _ThreadGroup(ranks, ranks.index(rank), rendezvous[ranks])
            for axis, partition in axes.items()
            for ranks in partition
            if rank in ranks
        }
        return ParallelDims(layout, rank, torch.device("cpu"), groups)

    return list(map(grid, range(layout.gpus)))


def on_threads(grids: list[ParallelDims], work: Callable[[ParallelDims], T]) -> list[T]:
    """Returns `work(grid)` of each rank. The first error unblocks the others, and is raised."""
    errors: list[Exception] = []

    def run(grid: ParallelDims) -> T:
        try:
            return work(grid)
        except Exception as error:
            errors.append(error)
            for group in (group for grid in grids for group in grid.groups.values()):
                group.process_group.barrier.abort()
            raise errors[0] from None

    with ThreadPoolExecutor(len(grids)) as pool:
        return list(pool.map(run, grids))
