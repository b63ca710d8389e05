"""Collectives that autograd and `torch.compile` can trace.

Each is a pair: one collective for the forward pass, and its transpose for the backward pass. In a
compiled layer they are torch's functional collectives, and so stay inside its graph.
"""

from typing import Any, Literal

import torch
from torch import Tensor

from strategies import compiler_internals
from strategies.grid import Group

Move = Literal["identity", "all_reduce", "all_gather", "reduce_scatter", "own_part"]


def _moved(move: Move, tensor: Tensor, group: Group, dim: int) -> Tensor:
    compiling = torch.compiler.is_compiling()
    if move == "identity":
        return tensor.view_as(tensor)
    if move == "own_part":  # It is a copy, so that the whole can be freed.
        return tensor.chunk(group.size, dim)[group.index].clone()
    if move == "all_reduce" and compiling:
        return compiler_internals.all_reduce(tensor.contiguous(), group)
    if move == "all_reduce":
        return group.all_reduce(tensor.clone(memory_format=torch.contiguous_format))

    rows = tensor.movedim(dim, 0).contiguous()
    if move == "all_gather":
        rows = compiler_internals.all_gather(rows, group) if compiling else group.all_gather(rows)
    elif compiling:
        rows = compiler_internals.reduce_scatter(rows, group)
    else:
        rows = group.reduce_scatter(rows)
    # The model may write to the result in place, which autograd forbids for a view made here.
    return rows.movedim(0, dim).clone(memory_format=torch.contiguous_format)


class _Pair(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, tensor: Tensor, group: Group, forward: Move, backward: Move, dim: int
    ) -> Tensor:
        ctx.move, ctx.group, ctx.dim = backward, group, dim
        return _moved(forward, tensor, group, dim)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None, None]:
        return _moved(ctx.move, gradient, ctx.group, ctx.dim), None, None, None, None


def _all_to_all(tensor: Tensor, group: Group, send: list[int], receive: list[int]) -> Tensor:
    if torch.compiler.is_compiling():
        return compiler_internals.all_to_all(tensor.contiguous(), group, send, receive)
    return group.all_to_all(tensor.contiguous(), send, receive)


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, tensor: Tensor, group: Group, send: list[int], receive: list[int]
    ) -> Tensor:
        ctx.group, ctx.send, ctx.receive = group, send, receive
        return _all_to_all(tensor, group, send, receive)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return _all_to_all(gradient, ctx.group, ctx.receive, ctx.send), None, None, None


def fan_out(tensor: Tensor, group: Group) -> Tensor:
    """Hands a tensor that all members hold to work of which each does a part."""
    return _Pair.apply(tensor, group, "identity", "all_reduce", 0)


def add_up(tensor: Tensor, group: Group) -> Tensor:
    """Sums the members' partial results."""
    return _Pair.apply(tensor, group, "all_reduce", "identity", 0)


def gather_and_fan_out(tensor: Tensor, group: Group, dim: int) -> Tensor:
    """`fan_out` for a tensor of which each member holds a slice."""
    return _Pair.apply(tensor, group, "all_gather", "reduce_scatter", dim)


def add_up_and_split(tensor: Tensor, group: Group, dim: int) -> Tensor:
    """`add_up`, after which each member keeps a slice."""
    return _Pair.apply(tensor, group, "reduce_scatter", "all_gather", dim)


def split(tensor: Tensor, group: Group, dim: int) -> Tensor:
    """Keeps this member's slice of a tensor that all hold."""
    return _Pair.apply(tensor, group, "own_part", "all_gather", dim)


def gather(tensor: Tensor, group: Group, dim: int) -> Tensor:
    """Undoes `split`."""
    return _Pair.apply(tensor, group, "all_gather", "own_part", dim)


def exchange(tensor: Tensor, group: Group, send: list[int], receive: list[int]) -> Tensor:
    """An all-to-all of rows."""
    return _AllToAll.apply(tensor, group, send, receive)
