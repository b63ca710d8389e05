"""ZeRO, through FSDP2.

The stages differ only in when weights are gathered and gradients are reduced:

    0, 1   weights stay for the step; gradients are reduced after the last micro-batch
    2      weights stay for the step; gradients are reduced after every micro-batch
    3      a layer's weights are gathered for each pass, and freed after it

Stage 0 is stage 1 with shard groups of one rank. Without offload, `replicas` does that faster.
"""

from collections import Counter
from itertools import chain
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
from strategies.replicas import Replicas
from strategies.stage import Stage
from strategies.weights import Weight


def shard(stage: Stage, store: Store) -> "Sharded | Replicas":
    """Shards the stage's fp32 master weights over the replicas, and gives them memory."""
    for weight in stage.weights:
        if not weight.shape:
            weight.as_vector()
        if weight in stage.fixed:
            device = stage.grid.device if _stays_whole(stage, weight) else "meta"
            weight.put(torch.zeros(weight.parameter.shape, dtype=stage.dtype, device=device))
    # Experts that EP has shared out have fewer replicas than the rest, so they form units apart.
    apart = stage.grid.layout.ep > 1
    experts = {layer: find_experts(layer) * apart for layer in stage.layers}
    layers, layout = _separable(stage.layers), stage.grid.layout
    if stage.grid["shard"].size == 1 and layout.zero < 3 and layout.offload == "none":
        units: list[tuple[nn.Module, str]] = []
        for layer in reversed(stage.layers):
            units += [(module, "expert_replicate") for module in experts[layer]]
            units += [(layer, "replicate")] * (layer in layers)
        return Replicas(stage, [*units, (stage, "replicate")])
    _shard_units(stage, store, list(chain(*experts.values())), "expert_replicate", "expert_shard")
    _shard_units(stage, store, [*layers, stage], "replicate", "shard")
    return Sharded(stage)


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


class Sharded:
    """Tells FSDP2 where in the step it is."""

    def __init__(self, stage: Any) -> None:
        self._stage, self._is_owed, self._has_gone_back = stage, False, False

    def begin_step(self) -> None:
        self._has_gone_back = False

    def before_backward(self, *, last: bool, put_off: bool = False) -> None:
        """With `put_off`, the pass leaves the weights' gradients for later."""
        stage, layout = self._stage, self._stage.grid.layout
        stage.set_is_last_backward(last)
        stage.set_requires_gradient_sync((last or layout.zero >= 2) and not put_off)
        # Until HSDP's groups have met, FSDP2 keeps the gradients on the GPU, offload or not.
        stage.set_requires_all_reduce((last or layout.offload != "none") and not put_off)
        stage.set_reshard_after_backward(last or layout.zero == 3)
        self._has_gone_back, self._is_owed = True, False

    def finish_layer(self, layer: nn.Module) -> None:
        """For gradients that were put off. FSDP2 sees the others by itself."""
        fsdp_internals.finish_backward_of(layer)
        self._is_owed = True

    def after_backward(self) -> None:
        if self._is_owed:
            fsdp_internals.finish_backward(self._stage)

    def end_step(self) -> None:
        """After an evaluation it frees the gathered weights, as a last backward pass would have."""
        for unit in () if self._has_gone_back else self._stage.modules():
            if isinstance(unit, FSDPModule):
                unit.reshard()
                fsdp_internals.forget_forward_passes(unit)
