"""Applying a `Layout` to a model: the whole order on one screen."""

from collections.abc import Container
from typing import Any

import torch

from strategies import context, expert, linear, recompute, sequence, tensor, vocabulary, zero
from strategies.grid import Grid
from strategies.kernels import attention, fp8, head
from strategies.kernels.compile import compile_layers
from strategies.kernels.options import KernelOptions
from strategies.lora import Lora
from strategies.offload import Store
from strategies.stage import Stage


def split_stage(
    config: Any,
    index: int,
    grid: Grid,
    dtype: torch.dtype,
    lora: Lora | None,
    kernels: KernelOptions,
) -> Stage:
    """One stage with its work split. Its parameters are still on the meta device."""
    layout = grid.layout
    # Cutting comes first, so that all the rest sees only this stage's layers.
    stage = Stage(config, index, grid, dtype, lora, kernels)
    if kernels.fused_attention:  # before CP, which wraps the attention that it finds
        attention.use_fused_attention(stage.model)
    if layout.pp_schedule == "zero_bubble":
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
    if kernels.fp8:  # after the cuts, whose sizes it needs
        fp8.multiply_in_fp8(stage)
    if kernels.fused_loss and stage.is_last:
        head.fuse_loss(stage, kernels.fused_loss)
    if kernels.compile:  # last, as it traces all that the others have put inside the layers
        compile_layers(stage)
    else:
        recompute.recompute_layers(stage)
    return stage


def compose(
    config: Any,
    grid: Grid,
    dtype: torch.dtype,
    store: Store,
    frozen: Container[str],
    lora: Lora | None,
    kernels: KernelOptions,
) -> list[Stage]:
    """This rank's stages of the model, not yet filled with weights. They compute in `dtype`."""
    own = grid.layout.stages_of(grid.position.pp)
    stages = [split_stage(config, index, grid, dtype, lora, kernels) for index in own]
    # ZeRO comes last: it shards whatever the others have left on this rank.
    for stage in stages:
        for weight in stage.weights:
            weight.parameter.requires_grad &= weight.name not in frozen
        stage.state = zero.shard(stage, store)
    return stages
