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
        parameters = [weight.parameter for weight in self.weights]
        if is_first := self.flat is None:
            sizes = [parameter.numel() for parameter in parameters]
            self.flat = parameters[0].new_empty(sum(sizes), dtype=torch.float32)
            for weight, p, total in zip(
                self.weights, parameters, self.flat.split(sizes), strict=True
            ):
                weight.gradient = total.view_as(p)
        totals, gradients = [], []
        for weight, parameter in zip(self.weights, parameters, strict=True):
            assert weight.gradient is not None
            if parameter.grad is not None:
                totals.append(weight.gradient)
                gradients.append(parameter.grad)
                parameter.grad = None
            elif is_first:
                weight.gradient.zero_()
        if totals:  # A small model's step is bound by the host, so this is one call.
            (torch._foreach_copy_ if is_first else torch._foreach_add_)(totals, gradients)


class Replicas:
    """A layer's gradients set off as soon as they are whole, while the pass goes on."""

    def __init__(self, stage: Stage, units: list[tuple[nn.Module, str]]) -> None:
        """`units` are in the order of the backward pass, each with the axis of its replicas."""
        self._stage = stage
        self._buckets: list[Bucket] = []
        self._masters: list[Tensor] = []
        self._copies: list[Tensor] = []
        """These are the masters in the dtype of the arithmetic, where that is not fp32."""
        self._done_with: dict[nn.Module, int] = {}
        for unit, axis in units:
            weights = [w for w in stage.weights.under(unit) if w.parameter.is_meta]
            for weight in weights:
                weight.share(axis, partial=False)
                weight.master = torch.zeros(weight.parameter.shape, device=stage.grid.device)
                weight.put(weight.master.to(stage.dtype))
                if stage.dtype != torch.float32:
                    self._masters.append(weight.master)
                    self._copies.append(weight.parameter)
            if trained := [weight for weight in weights if weight.parameter.requires_grad]:
                self._buckets.append(Bucket(trained, stage.grid[axis]))
            if unit in stage.layers:
                self._done_with[unit] = len(self._buckets)
                unit.register_forward_pre_hook(self._enter, prepend=True, with_kwargs=True)
        self._collected, self._is_last, self._is_put_off = 0, False, False
        self._sending: list[Any] = []

    def begin_step(self) -> None:
        if self._masters:
            with torch.no_grad():
                torch._foreach_copy_(self._copies, self._masters)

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
