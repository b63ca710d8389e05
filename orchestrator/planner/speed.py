"""How long a step takes: arithmetic, memory traffic, collectives, the bubble and offload."""

from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from orchestrator.planner.constants import (
    ADAPTER_PASSES,
    COMPILED,
    CUDNN_FLOPS_PER_BYTE,
    FITTED,
    ROUTING_PASSES,
    Constants,
)
from orchestrator.planner.layouts import Array, Layouts
from orchestrator.planner.links import Links
from orchestrator.planner.placement import Floor

ADAM_BYTES = 32
"""Read and written for each parameter, by the norm and the update."""
GLOO_SECONDS = 1e-3
"""That a collective takes between virtual GPUs, however small it is."""
ATTENTION_BLOCK = 128
"""Kernels work on blocks of this many keys, so on average half a block is computed in vain."""
FORWARD = 1 / 3
"""Its share of a layer's two passes."""


class Time(NamedTuple):
    """Seconds of a step, on the slowest rank. Traffic counts where arithmetic does not hide it."""

    arithmetic: Array
    layer_traffic: Array
    """Of TP, CP and EP."""
    pipeline: Array
    """The bubble, and the handovers between stages."""
    replica_traffic: Array
    """Of DP and ZeRO."""
    update: Array
    offload: Array

    @property
    def total(self) -> Array:
        passes = self.arithmetic + self.layer_traffic + self.pipeline
        return passes + (self.update + self.offload) + self.replica_traffic


class Speed:
    """Times are for one micro-batch of average size, unless they say otherwise."""

    def __init__(self, layouts: Layouts, floor: Floor, k: Constants = FITTED) -> None:
        self.c, self.k, self._floor, self.speeds = layouts, k, floor, floor.speeds
        self.model = layouts.work.model
        self.number = layouts.work.number(virtual=floor.virtual)
        self.links = Links(layouts, floor.speeds, k)
        self.tokens = layouts.rows / layouts.micro_batches * layouts.work.seq_len / layouts.cp

    def _constant(self, name: str) -> Array | float:
        """Returns one of the constants that compiling changes."""
        if self._floor.virtual or not self.c.work.kernels.compile:
            return float(getattr(self.k, name))
        if name in ("matmul_flops_per_byte", "logit_bytes"):  # A graph break leaves these alone.
            return COMPILED[name]
        return np.where(self.c.is_compiled, COMPILED[name], getattr(self.k, name))

    def step(self) -> Time:
        c, slowest = self.c, self._slowest_stage
        m, zero_bubble = c.micro_batches, c.pp_schedule == "zero_bubble"
        whole, handover = self._all_stages, self._handover
        # The slowest stage is always at work, but for one micro-batch's way through the others.
        # A finer schedule fills much of that, though no micro-batch can outrun its own passes.
        filled = np.where(zero_bubble, 1 + 2 * self._in_projections, c.chunks)
        busy = m * (slowest + handover)
        passes = busy + np.maximum(whole - slowest - handover, 0) / filled
        passes = np.maximum(passes, whole * (1 - FORWARD * zero_bubble) + (m - 1) * slowest / 3)

        traffic = m * c.share.layers.max(0) * self._layer_traffic
        return Time(
            arithmetic=m * slowest - traffic,
            layer_traffic=traffic,
            pipeline=passes - m * slowest,
            replica_traffic=self._replica_traffic() + self._tied_embeddings(),
            update=c.sharded_trained.max(0)
            * ADAM_BYTES
            / self.speeds.memory
            * (c.offload == "none"),
            offload=self._offload(),
        )

    def least(self) -> Array:
        """A time that no micro-batch, recompute, later ZeRO stage or finer schedule can beat.

        The layouts have micro-batches of one row, which make the least bubble. All rows at once
        make the least of everything else.
        """
        c = self.c
        at_once = Speed(replace(c, micro_batch=c.rows), self._floor, self.k)
        busy = at_once._slowest_stage + at_once._handover
        bubble = (self._all_stages - self._slowest_stage - self._handover) / 3
        return busy + bubble + at_once._replica_traffic()

    @cached_property
    def _handover(self) -> Array:
        """Of a rank, in both passes."""
        c = self.c
        sends = 2 * self.links.pp.send(self._activation / c.tp_slices)
        return (sends + self.k.handover_seconds * (c.pp > 1)) * c.chunks

    @cached_property
    def _all_stages(self) -> Array:
        layers = len(self.model.layers)
        passes = np.maximum(layers * self._layer + self._head, layers * self._issuing)
        return passes + self.c.pp * self._handover

    @cached_property
    def _slowest_stage(self) -> Array:
        """The host issues work while the GPU does it, so the slower of the two counts."""
        return np.maximum(self._gpu_work, self.c.share.layers.max(0) * self._issuing)

    @cached_property
    def _gpu_work(self) -> Array:
        share = self.c.share
        return (share.layers * self._layer + share.has_head * self._head).max(0)

    @cached_property
    def _layer(self) -> Array:
        """Both passes through an average one."""
        return self._layer_arithmetic + self._layer_traffic

    @cached_property
    def _issuing(self) -> Array:
        c, k = self.c, self.k
        seconds = self._constant("launch_seconds")
        seconds = seconds + 2 * self._collectives * k.collective_launch_seconds
        seconds = seconds + k.lockstep_seconds * (c.tp - 1) * (self.links.pp.nodes > 1)
        third_pass = (c.pp_schedule == "zero_bubble") & (c.pp > 1)
        return seconds * (1 + FORWARD * (c.recompute != "none") + FORWARD * third_pass)

    @cached_property
    def _collectives(self) -> Array:
        """In one pass through a layer."""
        c = self.c
        return (c.tp > 1) * 2 * (1 + c.sequence_parallel) + (c.cp > 1) * 4 + (c.ep > 1) * 3

    @cached_property
    def _head(self) -> Array:
        words = self.model.vocabulary / self.c.tp
        weights = words * self.model.width
        tokens = self.tokens * (self.c.work.typical_row.targets if self.model.fused_loss else 1)
        moved = self._constant("logit_bytes") * words * tokens + self._weight_bytes * weights
        return self._product(self._flops * weights * tokens) + moved / self.speeds.memory

    @cached_property
    def _activation(self) -> Array:
        return self.tokens * self.model.width * self.number

    @property
    def _weight_bytes(self) -> int:
        """Each pass reads a weight, and its gradient is written, read and added up in fp32."""
        return 2 * self.number if self.model.adapters else 4 * self.number + 8

    @property
    def _flops(self) -> int:
        """For a weight and a token. A weight under an adapter needs no gradient."""
        return 4 if self.model.adapters else 6

    @property
    def _in_projections(self) -> float:
        """The share of the work whose weight gradients zero-bubble can put off."""
        model = self.model
        dense = 0 if model.adapters else sum(model.layers) - model.in_experts
        return dense / sum(model.active or model.layers)

    def _product(self, flops: Array, flops_per_byte: float | None = None) -> Array:
        peak = self.speeds.tensor if self.number == 2 else self.speeds.fp32
        per_byte = flops_per_byte or self._constant("matmul_flops_per_byte")
        moved = flops / per_byte * self.number / 2
        return flops / (peak * self.k.matmul_share) + moved / self.speeds.memory

    @cached_property
    def _layer_arithmetic(self) -> Array:
        c, k, model = self.c, self.k, self.model
        active = sum(model.active or model.layers) / len(model.layers)
        products = self._product(
            self._flops * self.tokens * (active / c.tp + c.kv_copied * model.width)
        )
        attention = self._attention
        # Norms and residuals; then each column, written and read in both passes; then each
        # block's whole input and output, which no TP degree makes smaller.
        numbers = self._constant("width_passes") * model.width / c.tp_slices
        numbers = numbers + 6 * model.columns / c.tp
        numbers = numbers + ROUTING_PASSES * model.top_k * model.width / np.where(
            c.is_compiled, 2, 1
        )
        if model.adapters:  # This is about the sum of all projections' inputs and outputs.
            numbers = numbers + ADAPTER_PASSES * (1.5 * model.columns / c.tp + 8 * model.width)
        pointwise = self.tokens * (numbers + 12 * model.width) * self.number / self.speeds.memory
        weights = c.layer_held * self._weight_bytes / self.speeds.memory
        return (
            (products + attention) * (1 + k.recompute_share * (c.recompute == "full"))
            + pointwise * (1 + FORWARD * (c.recompute != "none"))
            + weights
        )

    @property
    def _attention(self) -> Array:
        """A pair costs four operations for each unit of width, and 2.5 times that going back."""
        work, flops_per_byte = self.c.work, self.k.attention_flops_per_byte
        keys, kernel = work.seq_len / 2, work.kernels.attention_kernel(cuda=True, flash=True)
        if kernel in ("varlen", "flex"):
            keys = min(work.typical_row.keys + ATTENTION_BLOCK / 2, keys)
        elif work.kernels.compile and kernel == "sdpa" and not self._floor.virtual:
            flops_per_byte = CUDNN_FLOPS_PER_BYTE
        pairs = self.tokens * keys * self.model.attention_width / self.c.tp
        return self._product(14 * pairs, flops_per_byte)

    @cached_property
    def _layer_traffic(self) -> Array:
        """The next operation needs each result, so nothing hides these."""
        c, model, links = self.c, self.model, self.links
        keys = 2 * model.head_width * np.maximum(model.kv_heads / c.tp, c.cp)
        heads = self.tokens * self.number * (2 * model.attention_width / c.tp + keys)
        routed = self._activation / c.tp_slices * model.top_k
        each_pass = (
            4 * links.tp.ring(self._activation)
            + 4 * links.cp.all_to_all(heads / 4)
            + 2 * links.ep.all_to_all(routed)
            + self._collectives * (GLOO_SECONDS * self._floor.virtual)
        )
        return each_pass * (2 + (c.recompute != "none"))

    def _replica_traffic(self) -> Array:
        """Gathers of weights and reductions of gradients, a layer at a time."""
        c, links = self.c, self.links
        experts, calls = c.experts_held.max(0), c.share.layers.max(0) + 1
        dense = c.held.max(0) - experts

        def over_shards(size: Array | float) -> Array:
            seconds = links.shard.ring(dense * size, calls)
            if self.model.experts:
                seconds = seconds + links.expert_shard.ring(experts * size, calls * (c.ep > 1))
            return seconds

        trained = self.model.trained / self.model.parameters
        moving = np.where((c.zero == 3) | (c.offload != "none"), 1, trained)
        gather, scatter = over_shards(self.number * moving), over_shards(4 * trained)
        between = links.replicate.all_reduce(4 * trained * dense / c.shards, calls)
        if self.model.experts:
            amount = 4 * trained * experts / c.expert_shards
            between = between + links.expert_replicate.all_reduce(amount, calls * (c.ep > 1))

        def showing(seconds: Array, behind: Array) -> Array:
            return seconds - np.minimum(seconds * self.k.overlap, behind)

        forward, backward = self._gpu_work * FORWARD, self._gpu_work * (1 - FORWARD)
        again = gather * (c.zero == 3)
        each_backward = again + scatter * (c.zero >= 2) + between * (c.offload != "none")
        earlier = showing(again, forward) + showing(each_backward, backward)
        # The embedding's gradient comes last, when no arithmetic is left to hide it.
        late = c.outside_held[0] / c.held.max(0)
        last = showing(again + (scatter + between) * (1 - late), backward)
        # The first gather waits for the update, and the step for the gather.
        ends = gather + last + (scatter + between) * late
        copies = 4 * self.number * c.held.max(0) / self.speeds.memory * (c.zero == 3)
        # While the GPU waits for the host, traffic is free.
        spare = self._slowest_stage - self._gpu_work
        others = (c.micro_batches - 1) * np.maximum(earlier + copies - spare, 0)
        return others + np.maximum(ends + copies - spare, 0)

    def _tied_embeddings(self) -> Array:
        c, model = self.c, self.model
        is_summed = model.tied and not model.adapters
        return self.links.pp.send(4 * is_summed * model.width * model.vocabulary / c.tp / c.shards)

    def _offload(self) -> Array:
        c, k = self.c, self.k
        if c.offload == "none":
            return np.zeros(1)
        gathers = np.where(c.zero == 3, 2 * c.micro_batches, 1)
        reductions = np.where(c.zero >= 2, c.micro_batches, 1)
        pcie = self.speeds.pcie * k.pcie_sharing * k.link_share
        seconds = 4 * (gathers + reductions) / pcie
        seconds = seconds + (12 * reductions + ADAM_BYTES) / k.host_bytes_per_second
        if c.offload == "disk":
            moved = 4 * gathers + 8 * reductions + ADAM_BYTES
            seconds = seconds + moved * np.minimum(c.unit, c.gpus) / k.disk_bytes_per_second
        fixed = self.number * gathers / (pcie if c.offload == "cpu" else k.disk_bytes_per_second)
        return (c.sharded_trained * seconds + (c.sharded - c.sharded_trained) * fixed).max(0)
