"""Data parallelism where nothing is sharded or offloaded, which includes a lone replica.

FSDP2 would copy every weight and gradient twice in each step, only to shard them over one rank.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from strategies import hooks
from strategies.grid import Group
from strategies.stage import Stage
from strategies.weights import Weight


@dataclass
class Bucket:
    """Weights whose gradients are summed in one collective."""

    weights: list[Weight]
    group: Group
    flat: Tensor | None = None

    def collect(self) -> None:
        """Adds what a backward pass has left to the step's sums, which are in fp32."""
        if self.group.size == 1 and self.weights[0].parameter.dtype == torch.float32:
            for weight in self.weights:  # autograd's own sums will do
                if weight.parameter.grad is None:
                    weight.parameter.grad = torch.zeros_like(weight.parameter)
                weight.gradient = weight.parameter.grad
            return
        sizes = [weight.parameter.numel() for weight in self.weights]
        if is_first := self.flat is None:
            self.flat = self.weights[0].parameter.new_empty(sum(sizes), dtype=torch.float32)
        for weight, total in zip(self.weights, self.flat.split(sizes), strict=True):
            new, weight.parameter.grad = weight.parameter.grad, None
            weight.gradient = total = total.view_as(weight.parameter)
            if new is not None:
                (total.copy_ if is_first else total.add_)(new)
            elif is_first:
                total.zero_()


class Replicas:
    """A layer's gradients set off as soon as they are whole, while the pass goes on."""

    def __init__(self, stage: Stage, units: list[tuple[nn.Module, str]]) -> None:
        """`units` are in the order of the backward pass, each with the axis of its replicas."""
        self._stage = stage
        self._buckets: list[Bucket] = []
        self._done_with: dict[nn.Module, int] = {}
        for unit, axis in units:
            weights = [w for w in stage.weights.under(unit) if w.parameter.is_meta]
            for weight in weights:
                weight.share(axis, partial=False)
                weight.master = torch.zeros(weight.parameter.shape, device=stage.grid.device)
                weight.put(weight.master.to(stage.dtype))
            if trained := [weight for weight in weights if weight.parameter.requires_grad]:
                self._buckets.append(Bucket(trained, stage.grid[axis]))
            if unit in stage.layers:
                self._done_with[unit] = len(self._buckets)
                unit.register_forward_pre_hook(self._enter, prepend=True, with_kwargs=True)
        self._collected, self._is_last, self._is_put_off = 0, False, False
        self._sending: list[Any] = []

    def begin_step(self) -> None:
        for weight in self._stage.weights if self._stage.dtype != torch.float32 else ():
            if weight.master is not None:
                weight.parameter.detach().copy_(weight.master)

    def before_backward(self, *, last: bool, put_off: bool = False) -> None:
        self._collected, self._is_last, self._is_put_off = 0, last, put_off

    def finish_layer(self, layer: nn.Module) -> None:
        self._collect(self._done_with.get(layer, 0))

    def after_backward(self) -> None:
        self._collect(len(self._buckets))

    def end_step(self) -> None:
        while self._sending:
            self._sending.pop().wait()
        for bucket in self._buckets:
            bucket.flat = None

    def _enter(self, layer: nn.Module, *arguments: Any) -> Any:
        dtype = self._stage.dtype
        if dtype != torch.float32:
            arguments = tree_map_only(
                Tensor, lambda t: t.to(dtype) if t.is_floating_point() else t, arguments
            )
        # Autograd runs later operations first, so the layer's gradients are whole by then. A leaf,
        # as a stage's input is, has no such place in the order.
        if (activation := hooks.activation_in(*arguments)).grad_fn:
            activation.register_hook(lambda _: self.finish_layer(layer))
        return arguments

    def _collect(self, count: int) -> None:
        """In one order on all ranks, even if some have passed a layer by."""
        while self._collected < count and not self._is_put_off:
            (bucket := self._buckets[self._collected]).collect()
            self._collected += 1
            if self._is_last and bucket.group.size > 1:
                group = bucket.group.process_group
                self._sending.append(dist.all_reduce(bucket.flat, group=group, async_op=True))
