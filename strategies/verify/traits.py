"""This module finds out what a model's forward pass does, by running a tiny copy of it."""

import copy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from strategies import transformers_internals
from strategies.kernels.fused_cross_entropy import find_logit_transform
from strategies.kernels.options import KernelOptions, LogitTransform
from strategies.meta_model import build
from strategies.stage import without_layers

RECORDING = "recording"


def logit_transform(tiny_model: Any, config: Any) -> LogitTransform | None:
    """Returns the logit transform of the model with `config`, or None if it cannot be fused."""
    try:
        transform = find_logit_transform(tiny_model)
        if transform in (None, LogitTransform()):
            return transform
        return find_logit_transform(without_layers(config))  # A scale may depend on the sizes.
    except Exception:  # A model's forward may raise anything on inputs that it does not expect.
        return None


def with_traits(options: KernelOptions, tiny_config: Any, ids: Tensor) -> KernelOptions:
    """Returns the options, updated with whether the model has dropout, windows, caps or sinks."""
    calls: list[dict[str, Any]] = []

    def record(_module: Any, query: Tensor, _key: Tensor, value: Tensor, *_: Any, **kw: Any) -> Any:
        calls.append(kw)
        return query.new_zeros(len(query), query.shape[2], query.shape[1], value.shape[3]), None

    model = build(copy.deepcopy(tiny_config)).train()
    if options.fused_attention:
        AttentionInterface.register(RECORDING, record)
        transformers_internals.set_attention_implementation(model.config, RECORDING)
    rng_state = torch.get_rng_state()
    try:
        with torch.no_grad():
            model(input_ids=ids, use_cache=False)
    except Exception:  # The copy may run only in eval mode. The default options are safe.
        return options

    def any_call_has(*names: str) -> bool:
        return any(call.get(name) is not None for call in calls for name in names)

    used_rng = not torch.equal(rng_state, torch.get_rng_state())
    return replace(
        options,
        windowed=any_call_has("sliding_window"),
        modifies_scores=any_call_has("softcap", "s_aux"),
        has_dropout=used_rng or any(call.get("dropout") for call in calls),
    )
