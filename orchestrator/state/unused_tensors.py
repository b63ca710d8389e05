"""This module decides which tensors in a model's files can be left out without changing it."""

import re
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from strategies.text_part import is_only_multimodal
from strategies.transformers_internals import ignored_on_load

NAMES_SHOWN = 3
MTP_COUNTS = (
    "num_nextn_predict_layers",
    "num_mtp_layers",
    "num_mtp_modules",
    "mtp_num_hidden_layers",
)
"""These config fields count the layers for multi-token prediction, which `transformers` omits."""
RECOMPUTED = (
    r"\.(inv_freq|cos_cached|sin_cached|position_ids|causal_mask|masked_bias|_extra_state)$"
    r"|\.(original_inv_freq|_float_tensor|attn\.bias|attention\.bias)$"
)
"""Older code saved these rotary tables, causal masks and the like. They are not weights."""
OTHER_HEADS = (
    r"(^|\.)(mtp|mtp_layers|medusa_head|v_head|value_head|pooler|seq_relationship)\."
    r"|^(score|classifier|qa_outputs|multiple_choice_head)\.|\.(k|v|kv)_scale$"
)
"""The logits do not depend on the heads for other tasks, or on the scales of an fp8 KV cache."""


def is_text_part(model: Any, config: Any) -> bool:
    """Returns whether the model is only the text part of its multimodal config."""
    return type(model.config) is not type(config) or is_only_multimodal(config)


class Unused(NamedTuple):
    heads: set[str]  # The export leaves these out, because training makes them outdated.
    copied: set[str]  # The export copies these, because other programs need them.
    unexplained: set[str]  # The model's results may depend on these.


def sort_unused(model: Any, config: Any, stored: Iterable[str], used: Collection[str]) -> Unused:
    """Sorts the `stored` tensors that the model does not use, except those that it recomputes."""
    text, head_patterns = config.get_text_config(), [OTHER_HEADS]
    # DeepSeek and GLM store their multi-token prediction as further decoder layers.
    for number in range(max(getattr(text, name, None) or 0 for name in MTP_COUNTS)):
        head_patterns.append(rf"\.layers\.{text.num_hidden_layers + number}\.")
    skipped, text_modules = ignored_on_load(model), set(map(_outer_module, used))
    unused = Unused(set(), set(), set())
    for key in (key for key in stored if key not in used and not re.search(RECOMPUTED, key)):
        is_other_modality = is_text_part(model, config) and _outer_module(key) not in text_modules
        if any(re.search(pattern, key) for pattern in head_patterns):
            unused.heads.add(key)
        elif is_other_modality or any(re.search(pattern, key) for pattern in skipped):
            unused.copied.add(key)
        else:
            unused.unexplained.add(key)
    return unused


def some_of(names: Collection[str]) -> str:
    more = f" and {len(names) - NAMES_SHOWN:,} more" if len(names) > NAMES_SHOWN else ""
    return ", ".join(sorted(names)[:NAMES_SHOWN]) + more


def _outer_module(key: str) -> tuple[str, ...]:
    return tuple(key.split(".")[:-1][:2])
