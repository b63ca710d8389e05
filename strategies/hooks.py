"""Changing the activation on its way into or out of a module, however the module is called.

Changes nest like brackets: of two, the later one is nearer to the module.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

Change = Callable[[Tensor], Tensor]
Function = TypeVar("Function", bound=Callable[..., Any])
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def _keyword_of_activation(kwargs: dict[str, Any]) -> str:
    if "hidden_states" in kwargs:
        return "hidden_states"
    return next(key for key, value in kwargs.items() if isinstance(value, Tensor))


def activation_in(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    activation: Tensor = args[0] if args else kwargs[_keyword_of_activation(kwargs)]
    return activation


def before(module: nn.Module, change: Change) -> None:
    def hook(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        if args:
            return (change(args[0]), *args[1:]), kwargs
        key = _keyword_of_activation(kwargs)
        return args, kwargs | {key: change(kwargs[key])}

    module.register_forward_pre_hook(hook, with_kwargs=True)


def after(module: nn.Module, change: Change) -> None:
    def hook(_module: nn.Module, _args: Any, output: Any) -> Any:
        return change(output) if isinstance(output, Tensor) else (change(output[0]), *output[1:])

    module.register_forward_hook(hook, prepend=True)


def replace_forward(module: nn.Module, forward: Callable[..., Any]) -> None:
    """Changes one module and not its class. Its name, its parameters and its hooks stay.

    Inside a layer, `forward` must be a function or a method. torch.compile guards on the identity
    of a `partial`, which would give each layer a graph of its own.
    """
    module.forward = forward


def uncompiled(function: Function) -> Function:
    """It runs as it is written, between two parts of a compiled layer."""
    return torch.compiler.disable(function)
