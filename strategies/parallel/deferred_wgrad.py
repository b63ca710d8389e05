"""This module defers the weight gradients of projections, for the zero-bubble schedule.

The previous stage waits only for the gradient of the input. The backward pass therefore computes
only that, and saves the tensors to compute the weight's gradient later, when the rank is idle.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from strategies import hooks
from strategies.parallel.projection import PROJECTIONS, as_linear, patch_projection


class DeferredWeightGrad(NamedTuple):
    projection: nn.Module
    weight: Tensor
    inputs: Tensor
    grad_output: Tensor

    def compute(self) -> None:
        grad = self.grad_output.flatten(0, -2).T @ self.inputs.flatten(0, -2)
        grad = as_linear(self.projection, grad).contiguous()
        self.weight.grad = grad if self.weight.grad is None else self.weight.grad.add_(grad)


def defer_weight_gradients(layer: nn.Module) -> list[DeferredWeightGrad]:
    """Patches the layer's projections, and returns the list that their backward passes add to."""
    deferred: list[DeferredWeightGrad] = []
    for module in layer.modules():
        if type(module) in PROJECTIONS:
            patch_projection(module).multiply = _DeferringMultiply(module, deferred)
    return deferred


class _DeferringMultiply:
    """This is a class, not a closure, so torch.compile does not guard on its list's length."""

    def __init__(self, projection: nn.Module, deferred: list[DeferredWeightGrad]) -> None:
        self.projection, self.deferred = projection, deferred

    def __call__(self, inputs: Tensor, weight: Tensor) -> Tensor:
        if weight.requires_grad:
            return _multiply_uncompiled(inputs, weight, self)
        return F.linear(inputs, as_linear(self.projection, weight))


class _InputGradientOnly(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, owner: _DeferringMultiply) -> Tensor:
        ctx.save_for_backward(inputs)
        ctx.weight, ctx.owner = weight, owner
        return F.linear(inputs, as_linear(owner.projection, weight))

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None]:
        projection, inputs = ctx.owner.projection, ctx.saved_tensors[0].detach()
        ctx.owner.deferred.append(DeferredWeightGrad(projection, ctx.weight, inputs, grad_output))
        return grad_output @ as_linear(projection, ctx.weight), None, None


_multiply_uncompiled = hooks.uncompiled(_InputGradientOnly.apply)
