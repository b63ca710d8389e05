"""Every use of the private parts of `torch.compile`. The compile tests fail when one moves."""

import math
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
import torch._dynamo
import torch._functorch.config
from torch import Tensor
from torch._dynamo.exc import FailOnRecompileLimitHit, TorchDynamoException
from torch.distributed import distributed_c10d

if TYPE_CHECKING:
    from strategies.grid import Group

COMPILE_ERRORS = (TorchDynamoException, FailOnRecompileLimitHit)
RECOMPILE_LIMIT = 256
"""All layers share one function, which has a graph for each kind of layer, shape and plan."""
_functional = torch.ops._c10d_functional


def configure() -> None:
    """Call this on the thread that trains, as torch keeps these settings for each thread."""
    dynamo: Any = torch._dynamo.config
    dynamo.recompile_limit = dynamo.accumulated_recompile_limit = RECOMPILE_LIMIT
    # A router's logits are noted in the forward pass, and need not be noted again in a recompute.
    dynamo.skip_fwd_side_effects_in_bwd_under_checkpoint = True
    # A backward graph that cannot be compiled then fails in the forward pass, which can fall back.
    torch._functorch.config.force_non_lazy_backward_lowering = True


def eager_where_it_fails(compiled: Callable[..., Any]) -> Callable[..., Any]:
    """A graph that cannot be compiled then runs uncompiled, and torch logs the reason."""

    def call(*args: Any, **kwargs: Any) -> Any:
        with torch._dynamo.config.patch(suppress_errors=True):
            return compiled(*args, **kwargs)

    return call


_compiling_until = -math.inf
"""This is when the last compilation ended, and infinity during one."""


@torch._dynamo.on_compile_start
def _note_start(_: Any) -> None:
    global _compiling_until
    _compiling_until = math.inf


@torch._dynamo.on_compile_end
def _note_end(_: Any) -> None:
    global _compiling_until
    _compiling_until = time.monotonic()


def seconds_since_compiling() -> float:
    """Any thread may ask. It is 0 during a compilation, and infinity before the first."""
    return max(time.monotonic() - _compiling_until, 0.0)


def mark_dynamic(tensor: Tensor) -> Tensor:
    """Afterwards a change in the tensor's first dimension causes no recompilation."""
    torch._dynamo.maybe_mark_dynamic(tensor, 0)
    return tensor


def register_group(group: "Group") -> None:
    """Compiled collectives find a group by its axis, so a graph also serves later plans.

    torch's own name for a group depends on how many groups were formed before it.
    """
    name: Any = group.axis
    distributed_c10d._unregister_process_group(name)
    distributed_c10d._register_process_group(name, group.process_group)


def all_reduce(tensor: Tensor, group: "Group") -> Tensor:
    return _functional.wait_tensor(_functional.all_reduce(tensor, "sum", group.axis))


def all_gather(tensor: Tensor, group: "Group") -> Tensor:
    return _functional.wait_tensor(
        _functional.all_gather_into_tensor(tensor, group.size, group.axis)
    )


def reduce_scatter(tensor: Tensor, group: "Group") -> Tensor:
    return _functional.wait_tensor(
        _functional.reduce_scatter_tensor(tensor, "sum", group.size, group.axis)
    )


def all_to_all(tensor: Tensor, group: "Group", send: list[int], receive: list[int]) -> Tensor:
    return _functional.wait_tensor(_functional.all_to_all_single(tensor, receive, send, group.axis))
