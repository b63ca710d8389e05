"""Collectives that autograd can see. Each is a pair: what goes forward, and what comes back."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from strategies import hooks
from strategies.grid import Group

Move = Callable[[Tensor], Tensor]


class _Pair(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, forward: Move, backward: Move) -> Tensor:
        ctx.move_back = backward
        return forward(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.move_back(gradient), None, None


_pair = hooks.uncompiled(_Pair.apply)


def _same(tensor: Tensor) -> Tensor:
    return tensor


def _summed(group: Group) -> Move:
    return lambda tensor: group.all_reduce(tensor.clone(memory_format=torch.contiguous_format))


def _along(dim: int, move: Move) -> Move:
    def along(tensor: Tensor) -> Tensor:
        moved = move(tensor.movedim(dim, 0).contiguous()).movedim(0, dim)
        return moved.clone(memory_format=torch.contiguous_format)  # a view may not be written to

    return along


def _own_part(group: Group, dim: int) -> Move:
    # A copy, so that the whole can be freed.
    return lambda tensor: tensor.chunk(group.size, dim)[group.index].clone()


def fan_out(tensor: Tensor, group: Group) -> Tensor:
    """Hands a tensor that all members hold to work of which each does a part."""
    return _pair(tensor, _same, _summed(group))


def add_up(tensor: Tensor, group: Group) -> Tensor:
    """Sums the members' partial results."""
    return _pair(tensor, _summed(group), _same)


def gather_and_fan_out(tensor: Tensor, group: Group, dim: int) -> Tensor:
    """`fan_out` for a tensor of which each member holds a slice."""
    return _pair(tensor, _along(dim, group.all_gather), _along(dim, group.reduce_scatter))


def add_up_and_split(tensor: Tensor, group: Group, dim: int) -> Tensor:
    """`add_up`, after which each member keeps a slice."""
    return _pair(tensor, _along(dim, group.reduce_scatter), _along(dim, group.all_gather))


def split(tensor: Tensor, group: Group, dim: int) -> Tensor:
    """Keeps this member's slice of a tensor that all hold."""
    return _pair(tensor, _own_part(group, dim), _along(dim, group.all_gather))


def gather(tensor: Tensor, group: Group, dim: int) -> Tensor:
    """Undoes `split`."""
    return _pair(tensor, _along(dim, group.all_gather), _own_part(group, dim))


def exchange(tensor: Tensor, group: Group, send: list[int], receive: list[int]) -> Tensor:
    """An all-to-all of rows."""
    return _pair(
        tensor,
        lambda rows: group.all_to_all(rows.contiguous(), send, receive),
        lambda rows: group.all_to_all(rows.contiguous(), receive, send),
    )
