"""How long a collective takes on the links that its group spans."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from orchestrator.planner.constants import Constants
from orchestrator.planner.hardware import Speeds
from orchestrator.planner.layouts import Array, Layouts, ceil_div

CARD = 400e9 / 8
"""The speed of one network card. A faster node has several."""


@dataclass(frozen=True)
class Link:
    """Between the members of a group: `size` ranks that are placed `stride` apart.

    Amounts are the bytes of the whole tensor. A group's traffic between two nodes gets the network
    shares of all its members there.
    """

    size: Array
    stride: Array | int
    layouts: Layouts
    speeds: Speeds
    k: Constants

    def _stays_within(self, neighbours: Array | float) -> Array:
        span = self.size * self.stride
        aligned = (neighbours % span == 0) | (self.layouts.gpus <= neighbours)
        return aligned | (self.size == 1)

    @cached_property
    def per_node(self) -> Array:
        unit = self.layouts.unit
        across = np.clip(unit // self.stride, 1, self.size)
        return np.where(self._stays_within(unit), self.size, across)

    @cached_property
    def nodes(self) -> Array:
        across = np.maximum(ceil_div(self.size, self.per_node), 2)
        return np.where(self._stays_within(self.layouts.unit), 1, across)

    @cached_property
    def on_nvlink(self) -> Array:
        unit = self.layouts.unit
        joined = np.minimum(self.speeds.nvlink_gpus, unit)
        return (unit == joined) | (self._stays_within(joined) & (unit % joined == 0))

    @cached_property
    def _inner(self) -> Array:
        peak = np.where(self.on_nvlink, self.speeds.nvlink, self.speeds.pcie * self.k.pcie_sharing)
        return peak * self.k.link_share

    @cached_property
    def _outer(self) -> Array:
        cards = self.per_node * self.speeds.network / CARD
        usable = np.minimum(cards, cards**self.k.card_scaling) * CARD
        return usable * self.k.link_share / self.nodes**self.k.congestion

    @cached_property
    def _seconds_per_byte(self) -> Array:
        inner = (1 - 1 / self.per_node) / self._inner
        return inner + (1 - 1 / self.nodes) / self._outer

    def ring(self, amount: Array, calls: Array | int = 1) -> Array:
        """An all-gather or a reduce-scatter, which passes every member in turn."""
        latency = (self.size - 1) * self.k.hop_seconds + (self.nodes - 1) * self.k.node_seconds
        return amount * self._seconds_per_byte + calls * latency

    def all_reduce(self, amount: Array, calls: Array | int = 1) -> Array:
        """Between nodes it goes up and down a tree, so its latency grows slowly."""
        hops, levels = self.per_node - 1, np.log2(self.nodes)
        latency = hops * self.k.hop_seconds + levels * self.k.node_seconds
        return 2 * (amount * self._seconds_per_byte + calls * latency)

    def all_to_all(self, amount: Array) -> Array:
        """Of one member's `amount`. Nothing is summed on the way, so all of it crosses."""
        near = (self.per_node - 1) / self.size / self._inner
        far = (1 - 1 / self.nodes) * self.per_node / self._outer
        latency = self.k.hop_seconds + (self.nodes > 1) * self.k.node_seconds
        return (amount * np.maximum(near, far) + latency) * (self.size > 1)

    def send(self, amount: Array) -> Array:
        """To the next member, over the slowest link that any pair has."""
        network = self.per_node * self.speeds.network * self.k.link_share
        seconds = np.where(self.nodes > 1, amount / network + self.k.node_seconds, 0)
        return np.maximum(seconds, amount / self._inner + self.k.hop_seconds) * (self.size > 1)


class Links:
    """The group of each kind of parallelism, as the placement lays it over the nodes."""

    def __init__(self, c: Layouts, speeds: Speeds, k: Constants) -> None:
        def link(size: Array, stride: Array | int) -> Link:
            return Link(size, stride, c, speeds, k)

        stage = c.tp * c.cp
        replica = np.where(c.pp_inside, stage * c.pp, stage)
        self.tp, self.cp, self.ep = link(c.tp, 1), link(c.cp, c.tp), link(c.ep, replica)
        self.pp = link(c.pp, np.where(c.pp_inside, stage, stage * c.dp))
        # CP's ranks hold the same weights, so they are members of ZeRO's groups too.
        copies, stride = c.dp * c.cp, replica // c.cp
        self.shard = link(c.shards, stride)
        self.replicate = link(copies // c.shards, stride * c.shards)
        experts = np.maximum(copies // c.ep // c.expert_shards, 1)
        self.expert_shard = link(c.expert_shards, stride * c.ep)
        self.expert_replicate = link(experts, stride * c.ep * c.expert_shards)
