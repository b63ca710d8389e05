"""Applying a `Layout` to a model: the whole order on one screen."""

from typing import Any

import torch

from strategies import tensor, vocabulary, zero
from strategies.grid import Grid
from strategies.stage import Stage


def split_stage(config: Any, index: int, grid: Grid, dtype: torch.dtype) -> Stage:
    """One stage with its work split. Its parameters are still on the meta device."""
    layout = grid.layout
    # Cutting comes first, so that all the rest sees only this stage's layers.
    stage = Stage(config, index, grid, dtype)
    if layout.tp > 1:
        vocabulary.split_vocabulary(stage)
        tensor.split_layers(stage)
    return stage


def compose(config: Any, grid: Grid, dtype: torch.dtype, allocate: zero.Allocate) -> list[Stage]:
    """This rank's stages of the model, not yet filled with weights. They compute in `dtype`."""
    stages = [split_stage(config, i, grid, dtype) for i in grid.layout.stages_of(grid.position.pp)]
    # ZeRO comes last: it shards whatever the others have left on this rank.
    for stage in stages:
        zero.shard(stage, allocate)
    return stages
