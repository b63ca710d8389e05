"""Data parallelism and ZeRO, all through FSDP2.

The stages differ only in when weights are gathered and gradients are reduced:

    0, 1   weights stay for the step; gradients are reduced after the last micro-batch
    2      weights stay for the step; gradients are reduced after every micro-batch
    3      a layer's weights are gathered for each pass, and freed after it

Stage 0 is stage 1 with shard groups of one rank.
"""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

from strategies import fsdp_internals
from strategies.grid import Grid
from strategies.stage import Stage

Allocate = Callable[[int], Tensor]
"""Returns that many fp32 zeros, wherever the state is kept."""


def shard(stage: Stage, allocate: Allocate) -> None:
    """Shards the stage's fp32 master weights over the replicas, and gives them memory."""
    grid = stage.grid
    for weight in stage.weights:
        if not weight.shape:
            weight.as_vector()
    mesh = _mesh(grid, "replicate", "shard")
    for unit in [*_separable(stage.layers), stage]:
        precision = MixedPrecisionPolicy(
            param_dtype=stage.dtype,
            reduce_dtype=torch.float32,
            cast_forward_inputs=unit is not stage and stage.dtype != torch.float32,
        )
        sharded: Any = fully_shard(
            unit, mesh=mesh, mp_policy=precision, reshard_after_forward=grid.layout.zero == 3
        )
        # The loss is already divided by the global number of targets, so replicas simply add up.
        sharded.set_gradient_divide_factor(1.0)
        sharded.set_force_sum_reduction_for_comms(True)
        fsdp_internals.give_memory(unit, allocate)
        fsdp_internals.reduce_unused_gradients_too(unit)

    group = grid["shard"]
    for weight in stage.weights:
        rows = -(-len(weight.parameter) // group.size)  # FSDP2 cuts dimension 0 as `chunk` does
        weight.pieces = weight.pieces_within(0, range(rows * group.index, rows * (group.index + 1)))
        weight.share("replicate", partial=False)


def _separable(layers: list[nn.Module]) -> list[nn.Module]:
    """The layers that share no parameter with another. The rest is gathered with the stage."""
    uses = Counter(p for layer in layers for p in layer.parameters())
    return [layer for layer in layers if all(uses[p] == 1 for p in layer.parameters())]


def _mesh(grid: Grid, replicate: str, shard: str) -> DeviceMesh:
    across, within = grid[replicate], grid[shard]
    if across.size == 1:
        return DeviceMesh.from_group(within.process_group, grid.device.type)
    ranks = torch.tensor(across.ranks)[:, None] + torch.tensor(within.ranks) - grid.rank
    groups = [across.process_group, within.process_group]
    return DeviceMesh.from_group(groups, grid.device.type, ranks, mesh_dim_names=(replicate, shard))


def prepare_backward(stage: Stage, *, last: bool) -> None:
    """Says what FSDP2 is to do after the coming backward pass."""
    assert isinstance(stage, FSDPModule)
    zero = stage.grid.layout.zero
    stage.set_is_last_backward(last)
    stage.set_requires_gradient_sync(last or zero >= 2)
    stage.set_requires_all_reduce(last)
    stage.set_reshard_after_backward(last or zero == 3)
