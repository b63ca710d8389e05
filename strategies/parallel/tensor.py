"""This module implements tensor parallelism, which splits heads and feed-forward columns.

The sharded weights are plain tensors, and the model's code runs on them unchanged. As in Megatron,
a block all-reduces its output in the forward pass, and its input's gradient in the backward pass. A
replicated weight inside a block gets a partial gradient, which is all-reduced later.
"""

import copy
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from strategies import collectives, dropout, hooks
from strategies.layout import split_range
from strategies.lora import LORA_A, LORA_B
from strategies.parallel import blocks
from strategies.parallel.blocks import Block
from strategies.parallel.projection import output_dim, patch_projection
from strategies.stage import Stage

ATTENTION_WIDTHS = ("split_size", "embed_dim", "hidden_size", "all_head_size", "inner_dim")
"""An attention module may store the total width of its heads under any of these names."""


def apply_tp(stage: Stage) -> None:
    for layer in stage.layers:
        for block in blocks.find_blocks(stage.model, layer):
            _split_block(stage, block, is_layer=block.module is layer)


def enter_tp_region(stage: Stage, tensor: Tensor) -> Tensor:
    """Applies the collective at a block's input, which has the shape [..., tokens, width]."""
    if stage.grid.layout.sequence_parallel:
        return collectives.gather_from_sp_region(tensor, stage.grid["tp"], -2)
    return collectives.copy_to_tp_region(tensor, stage.grid["tp"])


def leave_tp_region(stage: Stage, tensor: Tensor) -> Tensor:
    """Sums a block's partial outputs. Under SP, each rank keeps a slice of the tokens."""
    if stage.grid.layout.sequence_parallel:
        return collectives.reduce_scatter_to_sp_region(tensor, stage.grid["tp"], -2)
    return collectives.reduce_from_tp_region(tensor, stage.grid["tp"])


def sum_gradients_under(stage: Stage, module: nn.Module, exclude: tuple[Any, ...] = ()) -> None:
    """Marks the gradients of the module's replicated weights as partial along TP."""
    for weight in stage.weights.under(module):
        if weight.is_replicated_along("tp") and weight not in exclude:
            weight.replicate("tp", partial=True)


def _split_block(stage: Stage, block: Block, *, is_layer: bool) -> None:
    def next_masks(*, differ: bool) -> None:
        if stage.kernels.has_dropout:  # Reseed only if needed, as it breaks a compiled graph.
            dropout.next_masks(stage.grid.device, stage.grid["tp"], differ=differ)

    def enter(tensor: Tensor) -> Tensor:
        next_masks(differ=not block.gathered)
        return enter_tp_region(stage, tensor)

    def leave(tensor: Tensor) -> Tensor:
        next_masks(differ=stage.grid.layout.sequence_parallel)
        return leave_tp_region(stage, tensor)

    for name, projection in block.columns.items():
        _split_columns(stage, block, name, projection)
    for projection in block.rows.values():
        _split_rows(stage, block, projection, leave)
    if block.heads and not block.gathered:
        _set_local_head_counts(block, stage.grid.layout.tp)

    if is_layer:  # The layer holds the projections directly, next to its norms and residuals.
        for projection in block.columns.values():
            hooks.before(projection, enter)
    else:
        hooks.before(block.module, enter)
        output_biases = tuple(stage.weights.get(row, "bias") for row in block.rows.values())
        sum_gradients_under(stage, block.module, exclude=output_biases)


def _sections(block: Block, name: str, width: int) -> list[tuple[int, int]]:
    """Returns (width, units) for each section of a column-parallel projection's output.

    A fused projection has several sections, such as queries, keys and values. A unit is a head or a
    column, and is never split between ranks.
    """
    if block.gathered:
        return [(width, width)]
    if not block.heads:
        return [(width // 2, width // 2)] * 2 if name in blocks.FUSED_GATE_UP else [(width, width)]
    if name in blocks.FUSED_QKV:
        counts = [block.heads, block.kv_heads, block.kv_heads]
        return [(width * count // sum(counts), count) for count in counts]
    return [(width, block.kv_heads if name in blocks.KEY_OR_VALUE else block.heads)]


def _split_columns(stage: Stage, block: Block, name: str, projection: nn.Module) -> None:
    group, weight, dim = stage.grid["tp"], stage.weights.at(projection), output_dim(projection)
    width = weight.shape[dim]
    spans, shared, start = [], [], 0
    for section, units in _sections(block, name, width):
        # With fewer KV heads than ranks, neighbouring ranks hold copies of the same head.
        copies = max(group.size // units, 1)
        local = split_range(units, group.size // copies, group.index // copies)
        unit = section // units
        spans.append(range(start + local.start * unit, start + local.stop * unit))
        shared.append(f"tp/{copies}" if copies > 1 else "")
        start += section
    weight.shard("tp", dim, spans, shared)
    if bias := stage.weights.get(projection, "bias"):
        bias.shard("tp", 0, spans, shared)
    if lora_b := stage.weights.get(projection, LORA_B):
        lora_b.shard("tp", 0, spans, shared)
        stage.weights.at(projection, LORA_A).replicate("tp", partial=True)
    if dim == 1:
        vars(projection)["nf"] = sum(map(len, spans))  # Conv1D reads its output width here.

    def gather(part: Tensor) -> Tensor:
        padded = F.pad(part, (spans[0].start, width - spans[0].stop))
        whole = collectives.reduce_from_tp_region(padded, group)
        return collectives.copy_to_tp_region(whole, group)

    if block.gathered:
        hooks.after(projection, gather)


def _split_rows(stage: Stage, block: Block, projection: Any, leave: hooks.Change) -> None:
    group, weight, dim = stage.grid["tp"], stage.weights.at(projection), 1 - output_dim(projection)
    local = split_range(weight.shape[dim], group.size, group.index)
    weight.shard("tp", dim, [local])
    if lora_a := stage.weights.get(projection, LORA_A):
        lora_a.shard("tp", 1, [local])
        stage.weights.at(projection, LORA_B).replicate("tp", partial=True)
    if block.gathered:
        hooks.before(projection, lambda whole: whole[..., local.start : local.stop])

    patch_projection(projection).before_bias = leave


def _set_local_head_counts(block: Block, tp: int) -> None:
    """Sets this rank's head counts in every attribute from which the module may read them."""
    heads, kv_heads = block.heads // tp, max(block.kv_heads // tp, 1)
    attributes = vars(block.module)
    counts = {
        **dict.fromkeys(blocks.HEAD_COUNTS, heads),
        **dict.fromkeys(blocks.KV_HEAD_COUNTS, kv_heads),
        **{name: attributes[name] // tp for name in ATTENTION_WIDTHS if name in attributes},
        "num_key_value_groups": heads // kv_heads,
    }
    if "kv_dim" in attributes:
        counts["kv_dim"] = attributes["kv_dim"] * kv_heads // block.kv_heads
    attributes.update({name: count for name, count in counts.items() if name in attributes})
    if "config" in attributes:
        attributes["config"] = config = copy.copy(attributes["config"])
        local = {"num_attention_heads": heads, "num_key_value_heads": kv_heads}
        vars(config).update({name: count for name, count in local.items() if name in vars(config)})
