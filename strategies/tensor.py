"""Tensor parallelism: each rank holds some of the heads and feed-forward columns of every layer.

Weights are plain tensors, and the model's code runs on them unchanged. A block's input fans out to
the group, and its last projection adds the parts up: one collective each way for a block. Between
those two points every gradient is partial, so whatever is left whole there has its gradient summed.
"""

import copy
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from strategies import blocks, collectives, dropout, hooks, linear
from strategies.blocks import Block, output_dim
from strategies.layout import portion
from strategies.lora import DOWN, UP
from strategies.stage import Stage

ATTENTION_WIDTHS = ("split_size", "embed_dim", "hidden_size", "all_head_size", "inner_dim")


def split_layers(stage: Stage) -> None:
    for layer in stage.layers:
        for block in blocks.find_blocks(stage.model, layer):
            _split_block(stage, block, is_layer=block.module is layer)


def fan_out(stage: Stage, tensor: Tensor) -> Tensor:
    """On the way into a block. Tokens run along the last dimension but one."""
    if stage.grid.layout.sequence_parallel:
        return collectives.gather_and_fan_out(tensor, stage.grid["tp"], -2)
    return collectives.fan_out(tensor, stage.grid["tp"])


def add_up(stage: Stage, tensor: Tensor) -> Tensor:
    """On the way out of a block."""
    if stage.grid.layout.sequence_parallel:
        return collectives.add_up_and_split(tensor, stage.grid["tp"], -2)
    return collectives.add_up(tensor, stage.grid["tp"])


def sum_gradients_under(stage: Stage, module: nn.Module, spare: tuple[Any, ...] = ()) -> None:
    for weight in stage.weights.under(module):
        if weight.is_copied_along("tp") and weight not in spare:
            weight.share("tp", partial=True)


def _split_block(stage: Stage, block: Block, *, is_layer: bool) -> None:
    def next_masks(*, differ: bool) -> None:
        if stage.kernels.has_dropout:  # Reseeding would split a compiled layer's graph.
            dropout.next_masks(stage.grid.device, stage.grid["tp"], differ=differ)

    def enter(tensor: Tensor) -> Tensor:
        next_masks(differ=not block.gathered)
        return fan_out(stage, tensor)

    def leave(tensor: Tensor) -> Tensor:
        next_masks(differ=stage.grid.layout.sequence_parallel)
        return add_up(stage, tensor)

    for name, projection in block.columns.items():
        _split_columns(stage, block, name, projection)
    for projection in block.rows.values():
        _split_rows(stage, block, projection, leave)
    if block.heads and not block.gathered:
        _recount_heads(block, stage.grid.layout.tp)

    if is_layer:  # the projections sit on the layer itself, beside its norms and residuals
        for projection in block.columns.values():
            hooks.before(projection, enter)
    else:
        hooks.before(block.module, enter)
        added_afterwards = tuple(stage.weights.get(row, "bias") for row in block.rows.values())
        sum_gradients_under(stage, block.module, spare=added_afterwards)


def _sections(block: Block, name: str, width: int) -> list[tuple[int, int]]:
    """The parts of a projection's output: the width of each, and how many units it cuts into."""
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
        copies = max(group.size // units, 1)  # with too few KV heads, neighbours hold the same one
        own = portion(units, group.size // copies, group.index // copies)
        unit = section // units
        spans.append(range(start + own.start * unit, start + own.stop * unit))
        shared.append(f"tp/{copies}" if copies > 1 else "")
        start += section
    weight.keep("tp", dim, spans, shared)
    if bias := stage.weights.get(projection, "bias"):
        bias.keep("tp", 0, spans, shared)
    if up := stage.weights.get(projection, UP):
        up.keep("tp", 0, spans, shared)
        stage.weights.at(projection, DOWN).share("tp", partial=True)
    if dim == 1:
        vars(projection)["nf"] = sum(map(len, spans))  # Conv1D shapes its output by this

    def gather(part: Tensor) -> Tensor:
        padded = F.pad(part, (spans[0].start, width - spans[0].stop))
        return collectives.fan_out(collectives.add_up(padded, group), group)

    if block.gathered:
        hooks.after(projection, gather)


def _split_rows(stage: Stage, block: Block, projection: Any, leave: hooks.Change) -> None:
    group, weight, dim = stage.grid["tp"], stage.weights.at(projection), 1 - output_dim(projection)
    own = portion(weight.shape[dim], group.size, group.index)
    weight.keep("tp", dim, [own])
    if down := stage.weights.get(projection, DOWN):
        down.keep("tp", 1, [own])
        stage.weights.at(projection, UP).share("tp", partial=True)
    if block.gathered:
        hooks.before(projection, lambda whole: whole[..., own.start : own.stop])

    linear.take_over(projection, before_bias=leave)


def _recount_heads(block: Block, tp: int) -> None:
    """Tells an attention module how many heads it has now, wherever it may look that up."""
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
