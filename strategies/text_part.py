"""This module builds the text part of a multimodal model that has no causal LM in `transformers`.

It is the whole model, without the modules that only images or audio reach. So the model's own
`forward` still computes the logits, and every tensor has the name that it has in the whole model.
"""

from typing import Any

import torch
from torch import nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_MULTIMODAL_LM_MAPPING,
    AutoModelForMultimodalLM,
)

from strategies.custom_model import FactoryConfig

POSITION_AXES = 4  # These are the position in the text, and then time, height and width.


def is_only_multimodal(config: Any) -> bool:
    """Returns whether this is a multimodal decoder that `AutoModelForCausalLM` cannot load."""
    if isinstance(config, FactoryConfig) or type(config) in MODEL_FOR_CAUSAL_LM_MAPPING:
        return False
    has_encoder = any(part.is_encoder_decoder for part in (config, config.get_text_config()))
    return type(config) in MODEL_FOR_MULTIMODAL_LM_MAPPING and not has_encoder


def build_text_part(config: Any) -> Any:
    model = AutoModelForMultimodalLM.from_config(
        config, dtype=torch.float32, trust_remote_code=False
    )
    decoder = model.get_decoder()
    _keep_only(model, {decoder, model.get_input_embeddings(), model.get_output_embeddings()})
    if any(hasattr(module, "mrope_section") for module in decoder.modules()):
        decoder.register_forward_pre_hook(_add_position_axes, with_kwargs=True)
    return model


class _Removed(nn.Module):
    """This takes a tower's place. Some models ask for its device even if they get only text."""

    device = dtype = None


def _keep_only(module: nn.Module, kept: set[nn.Module]) -> None:
    """Removes all weights that are not inside one of the `kept` modules."""
    if module in kept:
        return
    for name, _ in list(module.named_parameters(recurse=False)):
        setattr(module, name, None)
    for name, child in list(module.named_children()):
        if not kept.isdisjoint(child.modules()):
            _keep_only(child, kept)
        elif child.state_dict():
            setattr(module, name, _Removed())


def _add_position_axes(_module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    """Repeats the positions for every axis of multimodal RoPE, as they are the same for text.

    Some of these decoders keep packed documents apart only if they are given all the axes.
    """
    if (positions := kwargs.get("position_ids")) is not None and positions.ndim == 2:
        kwargs["position_ids"] = positions.expand(POSITION_AXES, -1, -1)
    return args, kwargs
