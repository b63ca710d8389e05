"""Small operations that make NCCL create a layout's communicators and open their connections."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.distributed as dist

from strategies.grid import Grid, Group


def first_operations(grid: Grid) -> Iterator[Callable[[], None]]:
    """Yields operations that use each communicator once. Each waits for the device.

    All ranks follow one global order, so the operations cannot deadlock although they block.
    """
    # Every communicator takes GPU memory, and few models use the groups within a TP group.
    axes = [axis for axis in grid.groups if not axis.startswith("tp/") and axis != "pp"]
    for group in {id(grid[axis].process_group): grid[axis] for axis in axes}.values():
        if group.size > 1:
            yield partial(_use_collectives, group, grid.device)
    for group in (grid["ep"], grid["cp"]):
        if group.size > 1:
            yield partial(_use_all_to_all, group, grid.device)

    # torch gives each pair of ranks that send to each other a communicator of its own.
    pipeline = grid["pp"]
    wraps_around = pipeline.size > 2 and len(grid.layout.stages) > pipeline.size
    links = range(pipeline.size if wraps_around else pipeline.size - 1)
    for first in (*links[::2], *links[1::2]):  # links that share no rank connect at the same time
        second = (first + 1) % pipeline.size
        if pipeline.index in (first, second):
            yield partial(_use_link, pipeline, first, second, grid.device)
            yield partial(_use_link, pipeline, second, first, grid.device)


def _use_collectives(group: Group, device: torch.device) -> None:
    """NCCL connects its trees and its rings separately, when a collective first needs them."""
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
