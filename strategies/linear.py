"""Projections whose weight gradients can be put off, for the zero-bubble schedule.

The stage before waits only for the gradient of the input. So the backward pass computes that, and
notes what is needed to compute the weight's gradient later, when the rank would otherwise idle.
"""

from types import MethodType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from strategies import hooks
from strategies.lora import with_adapter

PROJECTIONS = (nn.Linear, Conv1D)


class Owed(NamedTuple):
    """The gradient of a projection's weight, not yet computed."""

    projection: nn.Module
    weight: Tensor
    inputs: Tensor
    gradient: Tensor

    def pay(self) -> None:
        due = self.gradient.flatten(0, -2).T @ self.inputs.flatten(0, -2)
        due = _as_linear(self.projection, due).contiguous()
        self.weight.grad = due if self.weight.grad is None else self.weight.grad.add_(due)


def _as_linear(projection: nn.Module, weight: Tensor) -> Tensor:
    return weight.T if isinstance(projection, Conv1D) else weight


class _InputGradientOnly(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, projection: Any) -> Tensor:
        ctx.save_for_backward(inputs)
        ctx.weight, ctx.projection = weight, projection
        return F.linear(inputs, _as_linear(projection, weight))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        owed = Owed(ctx.projection, ctx.weight, ctx.saved_tensors[0].detach(), gradient)
        ctx.projection.owed.append(owed)
        return gradient @ _as_linear(ctx.projection, ctx.weight), None, None


_putting_off = hooks.uncompiled(_InputGradientOnly.apply)


def take_over(projection: nn.Module, **settings: Any) -> None:
    """Replaces the projection's forward with `_project`, and adds to the settings that it reads."""
    vars(projection).update(settings)
    hooks.replace_forward(projection, MethodType(_project, projection))


def _project(projection: Any, inputs: Tensor) -> Tensor:
    """fp8 sets `multiply`, zero-bubble sets `owed`, and TP sets `before_bias` to its collective."""
    if hasattr(projection, "multiply"):
        product = projection.multiply(inputs, projection.weight)
    elif hasattr(projection, "owed") and projection.weight.requires_grad:
        product = _putting_off(inputs, projection.weight, projection)
    else:
        product = F.linear(inputs, _as_linear(projection, projection.weight))
    product = with_adapter(projection, inputs, product)
    if hasattr(projection, "before_bias"):
        product = projection.before_bias(product)
    return product if projection.bias is None else product + projection.bias


def put_off_weight_gradients(layer: nn.Module) -> list[Owed]:
    """Returns the list to which the layer's backward passes add what they owe."""
    owed: list[Owed] = []
    for module in layer.modules():
        if type(module) in PROJECTIONS:
            take_over(module, owed=owed)
    return owed
