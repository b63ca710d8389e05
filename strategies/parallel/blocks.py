"""This module finds a layer's attention and feed-forward blocks, for tensor parallelism.

A block is a module with column-parallel projections, which are split by their outputs, followed by
a row-parallel projection, which is split by its inputs. The model's `base_model_tp_plan` says which
projection is which. Those that it does not list are recognised by their names.
"""

from dataclasses import dataclass
from typing import Any

from torch import nn

from strategies.parallel.projection import PROJECTIONS
from strategies.transformers_internals import supports_attention_interface, supports_sdpa

KEY_OR_VALUE = {"k_proj", "v_proj", "key", "value", "wk", "wv"}
FUSED_QKV = {"qkv_proj", "c_attn", "Wqkv"}  # These output all queries, then keys, then values.
FUSED_BY_HEAD = {"query_key_value"}  # These output the query, key and value head by head.
FUSED_GATE_UP = {"gate_up_proj", "input_linear"}
COLUMNS = {
    *(KEY_OR_VALUE | FUSED_QKV | FUSED_BY_HEAD | FUSED_GATE_UP),
    *("q_proj", "query", "wq", "gate_proj", "up_proj", "w1", "w3"),
    *("c_fc", "fc1", "fc_in", "dense_h_to_4h"),
}
ROWS = {
    *("o_proj", "out_proj", "wo", "dense", "c_proj", "down_proj", "w2"),
    *("fc2", "fc_out", "dense_4h_to_h", "output_linear"),
}
HEAD_COUNTS = ("num_heads", "num_attention_heads", "n_heads", "n_head")
KV_HEAD_COUNTS = ("num_key_value_heads", "num_kv_heads", "kv_heads")


@dataclass(frozen=True)
class Block:
    module: nn.Module
    columns: dict[str, nn.Module]
    rows: dict[str, nn.Module]
    heads: int  # This is the number of query heads. It is 0 for a feed-forward block.
    kv_heads: int
    gathered: bool  # If true, the code between the projections needs all columns gathered.


def find_blocks(model: Any, layer: nn.Module) -> list[Block]:
    config = model.config.get_text_config()
    plan = {
        pattern.rpartition("*.")[2]: style
        for pattern, style in (config.base_model_tp_plan or {}).items()
    }
    blocks = []
    for path, module in layer.named_modules():
        styles = {
            name: plan.get(f"{path}.{name}".lstrip("."), _default_style(name))
            for name, child in module.named_children()
            if isinstance(child, PROJECTIONS)
        }
        columns = {n: module.get_submodule(n) for n, s in styles.items() if s.startswith("colwise")}
        rows = {n: module.get_submodule(n) for n, s in styles.items() if s.startswith("rowwise")}
        if columns and rows:
            heads, kv_heads = _count_heads(module, config)
            block = Block(module, columns, rows, heads, kv_heads, gathered=False)
            gathered = module is not layer and _needs_all_columns(block, styles, model)
            blocks.append(Block(module, columns, rows, heads, kv_heads, gathered))
    return blocks


def _default_style(name: str) -> str:
    return "colwise" if name in COLUMNS else "rowwise" if name in ROWS else ""


def _count_heads(module: nn.Module, config: Any) -> tuple[int, int]:
    """Returns the numbers of query heads and KV heads, or zeros if the module has no heads."""
    if not any(word in type(module).__name__ for word in ("Attention", "Attn", "MLA")):
        return 0, 0

    owners = module, getattr(module, "config", config)  # A layer may have a separate config.

    def first_count(names: tuple[str, ...]) -> int:
        counts = (getattr(owner, name, None) for owner in owners for name in names)
        return next((count for count in counts if isinstance(count, int)), 0)

    heads = first_count(HEAD_COUNTS) or 1
    if groups := getattr(module, "num_key_value_groups", 0):
        return heads, heads // groups
    return heads, first_count(KV_HEAD_COUNTS) or heads


def _needs_all_columns(block: Block, styles: dict[str, str], model: Any) -> bool:
    """Returns whether the code between the projections cannot run on a subset of the columns."""
    if block.heads and not supports_sdpa(model) and not supports_attention_interface(model):
        return True  # Older attention code has constants for every head, such as ALiBi slopes.
    if block.heads != block.kv_heads and FUSED_BY_HEAD & block.columns.keys():
        return True
    fused = FUSED_QKV | FUSED_GATE_UP
    if any("gather" in style and name not in fused for name, style in styles.items()):
        return True
    if "mla_kv_a_proj" in styles.values():
        return False  # Latent attention applies its replicated weights before the heads are split.
    split = {p for m in (*block.columns.values(), *block.rows.values()) for p in m.parameters()}
    # A scalar, or a norm over a single head, works with any number of heads.
    head_shape = (getattr(block.module, "head_dim", 1),)
    return any(
        p not in split and p.numel() > 1 and not ("norm" in name.lower() and p.shape == head_shape)
        for name, p in block.module.named_parameters()
    )
