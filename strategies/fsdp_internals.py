"""Every use of FSDP2's private parts. The parity tests fail when an upgrade moves one."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

from strategies.offload import Store


def _group(unit: Any) -> Any:
    """None for a unit without parameters of its own."""
    return unit._get_fsdp_state()._fsdp_param_group


def give_memory(unit: nn.Module, store: Store, *, gradients_too: bool) -> None:
    """Moves a unit's shards off the meta device, into memory that FSDP2 will not swap for its own.

    FSDP2 gathers from a padded buffer, and the parameter is a view of its start. Left to itself it
    would copy an uneven shard into a new buffer, and so detach it from ours. It adds to a gradient
    that is already there, so that stays in the store too.
    """
    if not (group := _group(unit)):
        return
    held = []
    for param in group.fsdp_params:
        size, trained = param.sharded_size, param.sharded_param.requires_grad
        count, dtype = param.padded_sharded_param_size.numel(), param.sharded_param.dtype
        held.append(padded := store.allocate(count, dtype))
        shard = param.to_sharded_dtensor(padded[: size.numel()].view(size))
        param.sharded_param = nn.Parameter(shard, requires_grad=trained)
        param._sharded_param_data = padded
        param._setattr_on_modules(param.sharded_param)
        if gradients_too and trained:
            held.append(gradient := store.allocate(size.numel()))
            param.sharded_param.grad = param.to_sharded_dtensor(gradient.view(size))

    def then_release(method: Callable[..., None]) -> Callable[..., None]:
        def call(*args: Any) -> None:
            method(*args)
            store.release(*held)

        return call

    group.wait_for_unshard = then_release(group.wait_for_unshard)
    group.post_backward = then_release(group.post_backward)


def finish_backward_of(layer: nn.Module) -> None:
    """What FSDP2 does after a layer's backward pass, for gradients that came outside of one."""
    if isinstance(layer, FSDPModule) and (group := _group(layer)):
        group.post_backward()


def finish_backward(root: Any) -> None:
    """The same for all units that are left, and then what it does after the whole pass."""
    root._get_fsdp_state()._root_post_backward_final_callback()


def forget_forward_passes(unit: FSDPModule) -> None:
    """FSDP2 notes each one, to know what to prefetch in its backward pass."""
    if group := _group(unit):
        group.comm_ctx.post_forward_order.clear()
        group._post_forward_indices.clear()


def reduce_unused_gradients_too(unit: nn.Module) -> None:
    """Makes a parameter that this rank's rows did not reach join the reduction, with zeros.

    FSDP2 would leave it out, and ranks that took different branches would add up unrelated numbers.
    """
    if not (group := _group(unit)):
        return
    post_backward = group.post_backward

    def with_all_gradients(*args: Any) -> None:
        params = [p for p in group.fsdp_params if p.sharded_param.requires_grad]
        if group.reduce_grads and all(hasattr(p, "_unsharded_param") for p in params):
            accumulating = any(p.unsharded_accumulated_grad is not None for p in params)
            for param in params:
                whole = param.unsharded_param
                if param.unsharded_accumulated_grad is None:
                    if whole.grad is None:
                        whole.grad = torch.zeros_like(whole)
                    if accumulating:  # one reduction takes one dtype
                        param.to_accumulated_grad_if_needed()
        post_backward(*args)

    group.post_backward = with_all_gradients
