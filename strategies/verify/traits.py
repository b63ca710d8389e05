"""Finding out what a model's forward pass does, by running a shrunken copy of it."""

import copy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from strategies.kernels.head import find_logit_transform
from strategies.kernels.options import KernelOptions, LogitTransform
from strategies.skeleton import build
from strategies.stage import without_layers

RECORDING = "recording"


def logit_transform(shrunken: Any, config: Any) -> LogitTransform | None:
    """`shrunken` is the copy, and `config` is the real model's."""
    try:
        found = find_logit_transform(shrunken)
        if found in (None, LogitTransform()):
            return found
        return find_logit_transform(without_layers(config))  # A scale may depend on the sizes.
    except Exception:  # A family's forward may raise anything on inputs that it does not expect.
        return None


def with_traits(options: KernelOptions, shrunken_config: Any, ids: Tensor) -> KernelOptions:
    """Fills in whether the model has dropout, windows, soft caps or sinks."""
    calls: list[dict[str, Any]] = []

    def record(_module: Any, query: Tensor, _key: Tensor, value: Tensor, *_: Any, **kw: Any) -> Any:
        calls.append(kw)
        return query.new_zeros(len(query), query.shape[2], query.shape[1], value.shape[3]), None

    model = build(copy.deepcopy(shrunken_config)).train()
    if options.fused_attention:
        AttentionInterface.register(RECORDING, record)
        model.config._attn_implementation = RECORDING
    before = torch.get_rng_state()
    try:
        with torch.no_grad():
            model(input_ids=ids, use_cache=False)
    except Exception:  # It has run only in eval mode so far. The defaults are the safe ones.
        return options

    def any_call_has(*names: str) -> bool:
        return any(call.get(name) is not None for call in calls for name in names)

    has_drawn = not torch.equal(before, torch.get_rng_state())
    return replace(
        options,
        windowed=any_call_has("sliding_window"),
        modifies_scores=any_call_has("softcap", "s_aux"),
        has_dropout=has_drawn or any(call.get("dropout") for call in calls),
    )
