"""Applying a `Layout` to a model: the whole order on one screen."""

from collections.abc import Container
from typing import Any

import torch

from strategies import (
    context,
    documents,
    expert,
    fp8,
    head,
    hooks,
    linear,
    recompute,
    sequence,
    tensor,
    vocabulary,
    zero,
)
from strategies.grid import Grid
from strategies.lora import Lora
from strategies.offload import Store
from strategies.stage import Stage
from strategies.tuning import Tuning


def split_stage(
    config: Any, index: int, grid: Grid, dtype: torch.dtype, lora: Lora | None, tuning: Tuning
) -> Stage:
    """One stage with its work split. Its parameters are still on the meta device."""
    layout = grid.layout
    # Cutting comes first, so that all the rest sees only this stage's layers.
    stage = Stage(config, index, grid, dtype, lora, tuning)
    if tuning.by_document:  # before CP, which wraps the attention that it finds
        documents.attend_by_document(stage.model)
    if layout.pp_schedule == "zero_bubble":  # before TP, which builds on the projections' forward
        stage.owed = {layer: linear.put_off_weight_gradients(layer) for layer in stage.layers}
    # Hooks nest like brackets. CP is outermost: sequence parallelism slices CP's slice.
    if layout.cp > 1:
        context.split_context(stage)
    if layout.tp > 1:
        vocabulary.split_vocabulary(stage)
        tensor.split_layers(stage)
    expert.split_experts(stage)
    if layout.sequence_parallel:  # after all cuts, as it sums the gradients of what is left whole
        sequence.split_between_blocks(stage)
    if tuning.fp8:  # after the cuts, whose sizes it needs
        fp8.multiply_in_fp8(stage)
    # Under GPipe every micro-batch would hold a gradient of the whole head.
    if tuning.fused_loss and stage.is_last and layout.pp_schedule != "gpipe":
        head.fuse_loss(stage)
    # Compiled code belongs to a class and its sizes, so other layers and later plans use it too.
    for layer in stage.layers if tuning.compile else ():
        hooks.replace_forward(layer, torch.compile(layer.forward))
    if layout.recompute != "none":  # from outside, or one break in the graph would undo compiling
        recompute.recompute_layers(stage)
    return stage


def compose(
    config: Any,
    grid: Grid,
    dtype: torch.dtype,
    store: Store,
    frozen: Container[str],
    lora: Lora | None,
    tuning: Tuning,
) -> list[Stage]:
    """This rank's stages of the model, not yet filled with weights. They compute in `dtype`."""
    own = grid.layout.stages_of(grid.position.pp)
    stages = [split_stage(config, index, grid, dtype, lora, tuning) for index in own]
    # ZeRO comes last: it shards whatever the others have left on this rank.
    for stage in stages:
        for weight in stage.weights:
            weight.parameter.requires_grad &= weight.name not in frozen
        stage.state = zero.shard(stage, store)
    return stages
