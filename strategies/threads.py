"""The ranks of a layout as threads of one process, so that a check needs no cluster."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from strategies.grid import Grid, Group, partitions
from strategies.layout import Layout

PATIENCE_SECONDS = 60
T = TypeVar("T")


class _Table:
    """Each member of a group puts something down, and takes a look at what all have put."""

    def __init__(self, size: int) -> None:
        self.barrier = threading.Barrier(size, timeout=PATIENCE_SECONDS)
        self._places: list[list[Tensor]] = [[] for _ in range(size)]

    def swap(self, index: int, parts: list[Tensor]) -> list[list[Tensor]]:
        self._places[index] = [part.detach().clone() for part in parts]
        self.barrier.wait()
        seen = list(self._places)
        self.barrier.wait()
        return seen


@dataclass(frozen=True)
class _ThreadGroup(Group):
    def _from_all(self, tensor: Tensor) -> list[Tensor]:
        return [parts[0] for parts in self.process_group.swap(self.index, [tensor])]

    def all_reduce(self, tensor: Tensor) -> Tensor:
        return tensor.copy_(torch.stack(self._from_all(tensor)).sum(0))

    def all_gather(self, tensor: Tensor) -> Tensor:
        return torch.cat(self._from_all(tensor))

    def reduce_scatter(self, tensor: Tensor) -> Tensor:
        return self.all_reduce(tensor.clone()).chunk(self.size)[self.index]

    def all_to_all(self, tensor: Tensor, send: list[int], receive: list[int]) -> Tensor:
        seen = self.process_group.swap(self.index, list(tensor.split(send)))
        return torch.cat([parts[self.index] for parts in seen])


def thread_grids(layout: Layout) -> list[Grid]:
    axes = partitions(layout)
    tables = {ranks: _Table(len(ranks)) for partition in axes.values() for ranks in partition}

    def grid(rank: int) -> Grid:
        groups: dict[str, Group] = {
            axis: _ThreadGroup(ranks, ranks.index(rank), tables[ranks])
            for axis, partition in axes.items()
            for ranks in partition
            if rank in ranks
        }
        return Grid(layout, rank, torch.device("cpu"), groups)

    return list(map(grid, range(layout.gpus)))


def on_threads(grids: list[Grid], work: Callable[[Grid], T]) -> list[T]:
    """Each rank's result. The first error frees the other ranks, and is raised."""
    errors: list[Exception] = []

    def run(grid: Grid) -> T:
        try:
            return work(grid)
        except Exception as error:
            errors.append(error)
            for group in (group for grid in grids for group in grid.groups.values()):
                group.process_group.barrier.abort()
            raise errors[0] from None

    with ThreadPoolExecutor(len(grids)) as pool:
        return list(pool.map(run, grids))
