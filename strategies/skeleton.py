"""A model without weights, and where its layers are."""

import copy
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode
from transformers import AutoModelForCausalLM

from strategies.errors import UserError

MAKERS = {torch.empty, torch.zeros, torch.ones, torch.randn}
FILLERS = {"normal_", "uniform_", "kaiming_uniform_", "constant_", "fill_", "zero_"}


class _WithoutWeights(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # One layer's experts may be more than the host would even reserve. No buffer is so large.
        if func in MAKERS and (made := func(*args, **kwargs | {"device": "meta"})).numel() > 2**28:
            return made
        # Filling a meta tensor does nothing, and takes longer than building the whole model.
        if getattr(func, "__name__", "") in FILLERS:
            tensor = args[0] if args else kwargs["tensor"]
            if tensor.is_meta:
                return tensor
        return func(*args, **kwargs)


def build(config: Any) -> Any:
    """In fp32. The config of a model that `transformers` has not got makes it itself."""
    if hasattr(config, "make_model"):
        return config.make_model()
    return AutoModelForCausalLM.from_config(config, dtype=torch.float32, trust_remote_code=False)


def skeleton(config: Any) -> Any:
    """The unmodified model in training mode, with its parameters on the meta device.

    Buffers are real, so rotary frequencies and their like need no repair later.
    """

    def to_meta(_module: nn.Module, _name: str, p: nn.Parameter) -> nn.Parameter:
        return p if p.is_meta else nn.Parameter(p.to("meta"), requires_grad=p.requires_grad)

    hook = register_module_parameter_registration_hook(to_meta)  # type: ignore[arg-type]
    with hook, _WithoutWeights():
        model = build(copy.deepcopy(config))
    if getattr(model.config, "output_router_logits", False):
        model.config.output_router_logits = False  # `balance` takes that loss, for each sequence
    keeps_frozen = getattr(model, "keeps_frozen", False)
    for parameter in () if keeps_frozen else model.parameters():  # as `from_pretrained` leaves them
        parameter.requires_grad = parameter.is_floating_point()
    return model.train()


def find_layers(model: Any) -> tuple[str, nn.ModuleList]:
    """The name and the list of the decoder layers: the decoder's list with the most parameters."""
    decoder = set(model.get_decoder().modules())
    lists = [item for item in model.named_modules() if isinstance(item[1], nn.ModuleList)]
    lists = [item for item in lists if len(item[1])]
    lists = [item for item in lists if item[1] in decoder] or lists
    if not lists:
        raise UserError(f"{type(model).__name__} has no list of layers, so it cannot be trained.")
    return max(lists, key=lambda item: sum(p.numel() for p in item[1].parameters()))


def unit_of(name: str, layers: str) -> str:
    """The layer that a tensor belongs to or, outside the list named `layers`, its own name."""
    if name.startswith(f"{layers}."):
        return ".".join(name.split(".")[: layers.count(".") + 2])
    return name
