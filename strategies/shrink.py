"""Narrow copies of a model's config, on which a check takes a moment.

They keep every layer and every switch, because a family's quirks hide there. Only sizes change.
"""

import re
from collections.abc import Iterator
from typing import Any

VOCABULARY, HEADS, WINDOW = 67, 4, 5
SIZES = {
    r"(.*_)?vocab_size(_per_layer_input)?|vocab_size_.*": VOCABULARY,
    r".*(intermediate|ffn|ff_|mlp|d_ff|dff|n_inner|d_inner|expert_hidden|feed_forward).*": 32,
    r"(num|n|moe_num)_(local_|routed_)?experts": 4,
    r"(num_)?experts_per_tok(en)?|moe_(top_?k|k)|top_k(_experts)?|num_selected_experts": 2,
    r"linear_num_(key_|value_)?heads|index_n(um)?_heads|(mamba_)?n_groups": 2,
    r"n_group|topk_group|num_expert_groups?|zero_expert_num": 1,
    r".*lora_rank|.*state_size|.*d_state|hidden_size_per_layer_input": 16,
    r"(.*_)?sliding_window(_size)?|window_size|(attention|mamba)_chunk_size|chunk_size": WINDOW,
    r"floor_scale|index_topk": WINDOW,  # what sets in only on long sequences must set in here
    r"max_position_embeddings|n_positions|max_seq_len|context_length": 64,
}
"""For whole numbers above these."""
NOT_A_SIZE = r".*(layer|step|freq|interval|period|offset|index|idx)s?"
QUERY_HEADS = r"(num|n|decoder|encoder|swa_num)_(attention_)?heads?"
KV_HEADS = r".*(key_value|kv)_heads|n_head_kv|num_query_groups"
HEAD_WIDTHS = r"(.*_)?head_(dim|size)|kv_channels|rotary_dim"


def shrunken(config: Any, kv_heads: int = 2) -> Iterator[Any]:
    """From the narrowest to the least changed. Not each will build, so try them in turn."""
    if getattr(config, "has_fixed_sizes", False):
        yield config
        return
    for head_width, rescale in [(16, False), (16, True), (None, False), (None, True)]:
        try:
            yield type(config).from_dict(_shrink(config, head_width, kv_heads, rescale))
        except Exception:  # each family checks its fields in its own way
            continue


def shallow(config: Any, layers: int) -> Any:
    """With only the first layers, where the config has the usual fields for them. Else as it is."""
    fields = config.to_dict()
    name = config.attribute_map.get("num_hidden_layers", "num_hidden_layers")
    if (depth := _size(fields.get(name))) <= layers:
        return config
    lists = {n: v[:layers] for n, v in fields.items() if isinstance(v, list) and len(v) == depth}
    try:
        return type(config).from_dict(fields | lists | {name: layers})
    except Exception:
        return config


def _shrink(config: Any, head_width: int | None, kv_heads: int, rescale: bool) -> dict[str, Any]:
    """Without `head_width`, heads stay as wide as they are. `rescale` follows the model's width."""
    fields = config.to_dict()

    def size(name: str) -> int:
        """The fields come first: asking the config for one that differs between layers raises."""
        return _size(fields[name] if name in fields else getattr(config, name, None))

    width, old_head = size("hidden_size"), size("head_dim")
    heads = size("num_attention_heads") or width // (old_head or 64) or HEADS
    old_head = old_head or width // heads
    new_width = HEADS * (head_width or width // heads)

    def resized(name: str, value: int) -> int:
        if name.endswith(("token_id", "token_index", "_index")) and value >= VOCABULARY:
            return VOCABULARY - 1
        if re.fullmatch(QUERY_HEADS, name):
            return HEADS * max(value // heads, 1)
        if re.fullmatch(KV_HEADS, name):
            return HEADS if value >= heads else min(value, kv_heads)
        if re.fullmatch(HEAD_WIDTHS, name) and old_head:
            scaled = max(value * (head_width or old_head) // old_head // 8 * 8, 8)
            return min(scaled, value)
        for pattern, size in SIZES.items():
            if re.fullmatch(pattern, name) and not re.fullmatch(NOT_A_SIZE, name):
                return min(value, size)
        if width and value % width == 0 and not name.endswith("theta"):
            return value // width * new_width
        if rescale and width and re.fullmatch(r".*(heads|groups|_dim|_size|_width|_ssm)", name):
            return max(value * new_width // width, 1) if value >= 8 else value
        return value

    def changed(name: str, value: Any) -> Any:
        if name == "per_layer_config" and value:
            return {n: {k: changed(k, v) for k, v in own.items()} for n, own in value.items()}
        if isinstance(value, list) and not re.search("layer|ids|section|pattern", name):
            return [changed(name, item) for item in value]
        return resized(name, value) if _size(value) > 1 else value

    for name, value in fields.items():
        part = getattr(config, name, None) if name in config.sub_configs else None
        fields[name] = (
            _shrink(part, head_width, kv_heads, rescale) if part else changed(name, value)
        )
    return fields


def _size(value: Any) -> int:
    return value if type(value) is int else 0
