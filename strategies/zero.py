"""Data parallelism and ZeRO, all through FSDP2.

The stages differ only in when weights are gathered and gradients are reduced:

    0, 1   weights stay for the step; gradients are reduced after the last micro-batch
    2      weights stay for the step; gradients are reduced after every micro-batch
    3      a layer's weights are gathered for each pass, and freed after it

Stage 0 is stage 1 with shard groups of one rank.
"""

from collections import Counter
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FSDPModule,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
)
from torch.distributed.tensor import DTensor

from strategies import fsdp_internals
from strategies.expert import find_experts
from strategies.grid import Grid
from strategies.offload import Store
from strategies.stage import Stage
from strategies.weights import Weight


def shard(stage: Stage, store: Store) -> None:
    """Shards the stage's fp32 master weights over the replicas, and gives them memory."""
    for weight in stage.weights:
        if not weight.shape:
            weight.as_vector()
        if weight in stage.fixed:
            device = stage.grid.device if _stays_whole(stage, weight) else "meta"
            weight.put(torch.zeros(weight.parameter.shape, dtype=stage.dtype, device=device))
    # Experts that EP has shared out have fewer replicas than the rest, so they form units apart.
    apart = stage.grid.layout.ep > 1
    experts = [module for layer in stage.layers for module in find_experts(layer) if apart]
    _shard_units(stage, store, experts, "expert_replicate", "expert_shard")
    _shard_units(stage, store, [*_separable(stage.layers), stage], "replicate", "shard")


def _stays_whole(stage: Stage, weight: Weight) -> bool:
    """A fixed weight that is on the GPU all the time needs no shard to be gathered from."""
    layout = stage.grid.layout
    return weight in stage.fixed and layout.zero < 3 and layout.offload == "none"


def _shard_units(
    stage: Stage, store: Store, units: list[nn.Module], replicate: str, shard: str
) -> None:
    """A unit's weights are gathered together, and its gradients reduced together."""
    grid, group = stage.grid, stage.grid[shard]
    mesh, offload = _mesh(grid, replicate, shard), grid.layout.offload
    pinned = offload == "cpu" and grid.device.type == "cuda"
    whole = {weight.parameter for weight in stage.weights if _stays_whole(stage, weight)}
    for unit in units:
        for weight in stage.weights.under(unit):
            is_in_an_inner_unit = isinstance(weight.parameter, DTensor)
            if not is_in_an_inner_unit and weight.parameter not in whole:
                rows = -(-len(weight.parameter) // group.size)  # FSDP2 cuts as `chunk` does
                own = range(rows * group.index, rows * (group.index + 1))
                weight.pieces = weight.pieces_within(0, own)
                weight.share(replicate, partial=False)
        sharded: Any = fully_shard(
            unit,
            mesh=mesh,
            reshard_after_forward=grid.layout.zero == 3,
            mp_policy=MixedPrecisionPolicy(
                param_dtype=stage.dtype,
                reduce_dtype=torch.float32,
                cast_forward_inputs=unit in stage.layers and stage.dtype != torch.float32,
            ),
            offload_policy=OffloadPolicy() if offload == "none" else CPUOffloadPolicy(pinned),
            ignored_params=whole or None,
        )
        # The loss is already divided by the global number of targets, so replicas simply add up.
        sharded.set_gradient_divide_factor(1.0)
        sharded.set_force_sum_reduction_for_comms(True)
        fsdp_internals.give_memory(unit, store, gradients_too=offload != "none")
        fsdp_internals.reduce_unused_gradients_too(unit)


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
    # Until HSDP's groups have met, FSDP2 keeps the gradients on the GPU, offload or not.
    stage.set_requires_all_reduce(last or stage.grid.layout.offload != "none")
    stage.set_reshard_after_backward(last or zero == 3)


def put_off_reduction(stage: Stage) -> None:
    """For a backward pass that leaves the weights' gradients for later."""
    assert isinstance(stage, FSDPModule)
    prepare_backward(stage, last=False)
    stage.set_requires_gradient_sync(False)


def finish_forward_only(stage: Stage) -> None:
    """Frees the gathered weights, as a step's last backward pass would have."""
    for unit in stage.modules():
        if isinstance(unit, FSDPModule):
            unit.reshard()
            fsdp_internals.forget_forward_passes(unit)
