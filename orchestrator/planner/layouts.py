"""Many layouts at once, as arrays that broadcast. The models of memory and speed take these."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from orchestrator.planner.shape import Workload
from orchestrator.planner.stages import Share, shares
from strategies.layout import Offload

Array = NDArray[Any]


def ceil_div(a: Any, b: Any) -> Any:
    return -(-a // b)


@dataclass(frozen=True)
class Layouts:
    """The fields of `Layout`, and those of its placement. All have as many dimensions."""

    work: Workload
    dp: Array
    pp: Array
    tp: Array
    cp: Array
    ep: Array
    zero: Array
    shard: Array
    micro_batch: Array
    sequence_parallel: Array
    pp_schedule: Array
    recompute: Array
    chunks: Array
    """Stages for each pipeline rank."""
    unit: Array
    """How many ranks in a row share a node."""
    pp_inside: Array
    """Neighbours are stages of one replica, and not replicas of one stage."""
    offload: Offload = "none"

    @cached_property
    def gpus(self) -> Array:
        return self.dp * self.pp * self.tp * self.cp

    @cached_property
    def rows(self) -> Array:
        """Of the busiest replica."""
        return ceil_div(self.work.global_batch, self.dp)

    @cached_property
    def micro_batches(self) -> Array:
        return ceil_div(self.rows, self.micro_batch)

    @cached_property
    def tp_slices(self) -> Array:
        """Into how many parts TP cuts what lies between its blocks."""
        return np.where(self.sequence_parallel, self.tp, 1)

    @cached_property
    def shards(self) -> Array:
        """The ranks that share one copy of the state."""
        return np.where(self.zero > 0, self.shard * self.cp, 1)

    @cached_property
    def is_plain(self) -> Array:
        """Nothing is gathered, and gradients are reduced where they lie."""
        return (self.shards == 1) & (self.zero < 3) & (self.offload == "none")

    @cached_property
    def is_compiled(self) -> Array:
        """Zero-bubble breaks a layer's graph at every projection, so it counts as uncompiled."""
        return np.where(self.pp_schedule == "zero_bubble", False, self.work.kernels.compile)

    @cached_property
    def expert_shards(self) -> Array:
        return np.maximum(self.shards // np.gcd(self.shard, self.ep), 1)

    @cached_property
    def share(self) -> Share:
        """Of the pipeline ranks that can be the fullest or the slowest, along a new first axis."""
        both = self.pp + 1j * self.chunks
        distinct, index = np.unique(both, return_inverse=True)
        table = np.array([shares(self.work.model, int(n.real), int(n.imag)) for n in distinct])
        return Share(*table.T[:, :, index.reshape(both.shape)])

    @cached_property
    def held(self) -> Array:
        """The parameters that each of those ranks computes with."""
        return self._dense + self.experts_held

    @cached_property
    def sharded(self) -> Array:
        """And those whose state it keeps."""
        return self._dense / self.shards + self.experts_held / self.expert_shards

    @cached_property
    def held_trained(self) -> Array:
        model = self.work.model
        return (
            (self.held - self.outside_held) * model.trained_inside if model.adapters else self.held
        )

    @cached_property
    def sharded_trained(self) -> Array:
        return self.held_trained / self.shards if self.work.model.adapters else self.sharded

    @cached_property
    def experts_held(self) -> Array:
        return self.share.in_experts / (self.tp * self.ep)

    @cached_property
    def outside_held(self) -> Array:
        return self.share.outside / self.tp

    @cached_property
    def layer_held(self) -> Array:
        """Of the largest layer."""
        model = self.work.model
        experts = model.in_experts / sum(model.layers)
        return max(model.layers) * (1 - experts + experts / self.ep) / self.tp

    @cached_property
    def kv_copied(self) -> Array:
        """The columns of keys and values that a rank has beyond its even share."""
        model = self.work.model
        return 2 * model.head_width * np.maximum(1 - model.kv_heads / self.tp, 0)

    @cached_property
    def _dense(self) -> Array:
        share = self.share
        copies = share.layers * self.kv_copied * self.work.model.width
        return (share.in_layers - share.in_experts) / self.tp + self.outside_held + copies
