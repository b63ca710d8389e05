"""This module provides collectives that autograd and `torch.compile` can trace.

Each function runs one collective in the forward pass, and its transpose in the backward pass. In a
compiled layer they use torch's functional collectives, which stay inside the layer's graph.
"""

from typing import Any, Literal

import torch
from torch import Tensor

from strategies import torch_internals
from strategies.grid import Group

Collective = Literal["identity", "all_reduce", "all_gather", "reduce_scatter", "split"]


def _run_collective(collective: Collective, tensor: Tensor, group: Group, dim: int) -> Tensor:
    compiling = torch.compiler.is_compiling()
    if collective == "identity":
        return tensor.view_as(tensor)
    if collective == "split":  # Copy the slice, so that the full tensor can be freed.
        return tensor.chunk(group.size, dim)[group.index].clone()
    if collective == "all_reduce" and compiling:
        return torch_internals.all_reduce(tensor.contiguous(), group)
    if collective == "all_reduce":
        return group.all_reduce(tensor.clone(memory_format=torch.contiguous_format))

    rows = tensor.movedim(dim, 0).contiguous()
    if collective == "all_gather":
        rows = torch_internals.all_gather(rows, group) if compiling else group.all_gather(rows)
    elif compiling:
        rows = torch_internals.reduce_scatter(rows, group)
    else:
        rows = group.reduce_scatter(rows)
    # Return a copy: autograd forbids in-place writes to a view that a custom function returns.
    return rows.movedim(0, dim).clone(memory_format=torch.contiguous_format)


class _CollectivePair(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, tensor: Tensor, group: Group, forward: Collective, backward: Collective, dim: int
    ) -> Tensor:
        ctx.collective, ctx.group, ctx.dim = backward, group, dim
        return _run_collective(forward, tensor, group, dim)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None, None]:
        return _run_collective(ctx.collective, gradient, ctx.group, ctx.dim), None, None, None, None


def _all_to_all(tensor: Tensor, group: Group, send: list[int], receive: list[int]) -> Tensor:
    if torch.compiler.is_compiling():
        return torch_internals.all_to_all(tensor.contiguous(), group, send, receive)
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


def copy_to_tp_region(tensor: Tensor, group: Group) -> Tensor:
    """Returns the tensor unchanged, and all-reduces its gradient in the backward pass."""
    return _CollectivePair.apply(tensor, group, "identity", "all_reduce", 0)


def reduce_from_tp_region(tensor: Tensor, group: Group) -> Tensor:
    """All-reduces the ranks' partial results. The backward pass is the identity."""
    return _CollectivePair.apply(tensor, group, "all_reduce", "identity", 0)


def gather_from_sp_region(tensor: Tensor, group: Group, dim: int) -> Tensor:
    """All-gathers along `dim`, and reduce-scatters the gradient in the backward pass."""
    return _CollectivePair.apply(tensor, group, "all_gather", "reduce_scatter", dim)


def reduce_scatter_to_sp_region(tensor: Tensor, group: Group, dim: int) -> Tensor:
    """Reduce-scatters along `dim`, and all-gathers the gradient in the backward pass."""
    return _CollectivePair.apply(tensor, group, "reduce_scatter", "all_gather", dim)


def split(tensor: Tensor, group: Group, dim: int) -> Tensor:
    """Returns this rank's slice of a replicated tensor. The backward pass all-gathers."""
    return _CollectivePair.apply(tensor, group, "split", "all_gather", dim)


def gather(tensor: Tensor, group: Group, dim: int) -> Tensor:
    """All-gathers along `dim`. The backward pass keeps this rank's slice of the gradient."""
    return _CollectivePair.apply(tensor, group, "all_gather", "split", dim)


def all_to_all(tensor: Tensor, group: Group, send: list[int], receive: list[int]) -> Tensor:
    """Sends `send[i]` rows to rank `i` of the group, and receives `receive[i]` rows from it."""
    return _AllToAll.apply(tensor, group, send, receive)
