"""These small operations make NCCL create and connect all the communicators of a layout."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.distributed as dist

from strategies.grid import Group, ParallelDims


def first_operations(grid: ParallelDims) -> Iterator[Callable[[], None]]:
    """Yields a blocking operation for each communicator, in a global order that cannot deadlock."""
    # TP's subgroups are skipped, because few models use them and each one takes GPU memory.
    axes = [axis for axis in grid.groups if not axis.startswith("tp/") and axis != "pp"]
    for group in {id(grid[axis].process_group): grid[axis] for axis in axes}.values():
        if group.size > 1:
            yield partial(_use_collectives, group, grid.device)
    for group in (grid["ep"], grid["cp"]):
        if group.size > 1:
            yield partial(_use_all_to_all, group, grid.device)

    # torch creates a separate communicator for each pair of ranks that send to each other.
    pipeline = grid["pp"]
    wraps_around = pipeline.size > 2 and len(grid.layout.stages) > pipeline.size
    links = range(pipeline.size if wraps_around else pipeline.size - 1)
    for first in (*links[::2], *links[1::2]):  # Links that share no rank connect in parallel.
        second = (first + 1) % pipeline.size
        if pipeline.index in (first, second):
            yield partial(_use_link, pipeline, first, second, grid.device)
            yield partial(_use_link, pipeline, second, first, grid.device)


def _use_collectives(group: Group, device: torch.device) -> None:
    """Runs an all-reduce and an all-gather, as NCCL connects its trees and rings on first use."""
    group.all_gather(group.all_reduce(torch.zeros(1, device=device))).tolist()


def _use_all_to_all(group: Group, device: torch.device) -> None:
    ones = [1] * group.size
    group.all_to_all(torch.zeros(group.size, device=device), ones, ones).tolist()


def _use_link(group: Group, sender: int, receiver: int, device: torch.device) -> None:
    message = torch.zeros(1, device=device)
    if group.index == sender:
        dist.send(message, group.ranks[receiver], group.process_group)
    else:
        dist.recv(message, group.ranks[sender], group.process_group)
    message.tolist()
