"""The memory that a step takes on the fullest GPU, on a host and on a disk.

A rank is fullest at one of a few moments of a backward pass. Each moment is a `Memory`.
"""

from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np

from orchestrator.planner.kept import Kept
from orchestrator.planner.layouts import Array, Layouts
from orchestrator.planner.placement import Floor
from orchestrator.planner.shape import ModelShape

MASTER, MOMENTS, GRADIENT = 4, 8, 4
"""Bytes for each parameter. Gradients add up in fp32."""


def whole_state(model: ModelShape, number: int) -> tuple[float, float]:
    """Of the model and of its largest layer, with nothing sharded or offloaded."""
    each = MASTER + MOMENTS + GRADIENT
    layer = max(model.layers) * (number + model.trained_inside * each)
    beside = each - MASTER * (number == MASTER)  # weights in fp32 are their own master
    return model.parameters * number + model.trained * beside, layer


class Memory(NamedTuple):
    """Bytes, with the first axis of `Layouts.share`."""

    parameters: Array
    gradients: Array
    optimizer: Array
    activations: Array
    logits: Array
    buffers: Array
    """What is in passing: a layer's gradients, and copies for collectives."""

    @property
    def total(self) -> Array:
        state = self.parameters + self.optimizer + self.gradients
        return state + self.buffers + (self.activations + self.logits)


class Footprint:
    def __init__(self, layouts: Layouts, floor: Floor) -> None:
        self.c, self.model, self._floor = layouts, layouts.work.model, floor
        self.number = layouts.work.number(virtual=floor.virtual)
        self._kept = Kept(layouts, virtual=floor.virtual)

    @cached_property
    def peak(self) -> Array:
        return reduce(np.maximum, (moment.total for moment in self.moments)).max(0)

    @cached_property
    def fullness(self) -> Array:
        """Of the GPU, the host or the disk, whichever is fullest. Above 1 it does not fit."""
        floor = self._floor
        elsewhere = np.maximum(self.host / floor.host_memory, self.disk / self.c.work.disk)
        return np.maximum(self.peak / floor.gpu_memory, elsewhere)

    @cached_property
    def host(self) -> Array:
        """Of a node. A virtual GPU's memory is the host's too."""
        c = self.c
        each = self._offloaded if c.offload == "cpu" else np.zeros(1)
        return (each + self.peak if self._floor.virtual else each) * np.minimum(c.unit, c.gpus)

    @property
    def disk(self) -> Array:
        c = self.c
        return self._offloaded * np.minimum(c.unit, c.gpus) * (c.offload == "disk")

    @property
    def _offloaded(self) -> Array:
        c = self.c
        trained = c.sharded_trained * (MASTER + MOMENTS + GRADIENT)
        return (trained + (c.sharded - c.sharded_trained) * self.number).max(0)

    @cached_property
    def moments(self) -> list[Memory]:
        c, n, kept = self.c, self.number, self._kept.all_in_flight
        layer, outside, head = c.layer_held, c.outside_held, n * self._kept.head_gradient
        masters, optimizer = (c.sharded_trained * size * self._on_gpu for size in (MASTER, MOMENTS))
        # Under adapters, weights have the arithmetic's precision, and only ZeRO-3 shards them.
        masters = masters + n * (c.sharded - c.sharded_trained) * (c.zero == 3) * self._on_gpu
        trained, trained_ends = (
            layer * self.model.trained_inside,
            outside * (not self.model.adapters),
        )
        logits, waiting = self._kept.logits
        early, late = self._gradients
        # Weights stay for the step, unless they stream. The step's last pass frees them as it goes.
        # In fp32, plain replicas compute with the masters themselves.
        stay = n * (c.held - c.held_trained * (c.is_plain & (n == 4))) * (c.zero < 3)
        stay_late = stay * (
            (c.micro_batches > 1) | c.is_plain | bool(self.model.adapters and self._on_gpu)
        )
        gathered = n * ~c.is_plain
        two_layers = gathered * (outside + np.minimum(c.share.layers, 1 + (c.shards > 1)) * layer)
        # FSDP2 keeps a reduction's buffer until the next one, though that be in the next pass.
        buffer = GRADIENT * trained * self._reduces
        last_buffer = (
            GRADIENT * np.maximum(trained_ends, trained) * self._reduces * (c.micro_batches > 1)
        )
        other_stages = (c.chunks - 1) * buffer
        put_off = GRADIENT * trained_ends * (c.pp_schedule == "zero_bubble") * self._reduces
        left = kept - self._kept.micro_batch / c.chunks

        def moment(weights: Array, gradients: Array, tokens: Array, buffers: Array) -> Memory:
            buffers = buffers + other_stages
            return Memory(masters + weights, gradients, optimizer, tokens, waiting, buffers)

        in_loss = moment(stay, early, kept, last_buffer)._replace(logits=logits)
        gathering_ends = moment(
            np.maximum(stay, gathered * (2 * outside + layer) * self._gathers_ends),
            early,
            kept,
            last_buffer,
        )
        in_last_layer = moment(
            np.maximum(stay, two_layers),
            early,
            kept + self._kept.layer_at_work,
            head
            + n * np.maximum(trained, layer * self._prefetch)
            + np.maximum(last_buffer, buffer),
        )
        after_last_layer = moment(
            np.maximum(stay, two_layers - n * layer), early, kept, head + self._reducing(trained)
        )
        in_first_layer = moment(
            np.maximum(stay_late, gathered * (outside + layer)),
            np.where(c.pp_schedule == "zero_bubble", early, late),
            left + self._kept.owed / c.chunks + self._kept.layer + self._kept.layer_at_work,
            head + n * trained + buffer,
        )
        # From here on, a lone pass's results are among the gradients.
        counted = GRADIENT / c.shards * (self._on_gpu & (c.micro_batches == 1))
        ends = np.maximum(stay_late, gathered * outside)
        after_first_layer = moment(
            ends, late, left, head + self._reducing(trained) - counted * trained
        )
        in_embedding = moment(
            ends, late, left, n * trained_ends + 2 * head * self.model.tied + buffer + put_off
        )
        at_the_end = moment(
            stay_late * (self._reduces | c.is_plain),
            late,
            left,
            self._reducing(trained_ends) - counted * trained_ends,
        )
        return [
            *(in_loss, gathering_ends, in_last_layer, after_last_layer),
            *(in_first_layer, after_first_layer, in_embedding, at_the_end),
        ]

    @property
    def _on_gpu(self) -> bool:
        return self.c.offload == "none"

    @property
    def _gathers_ends(self) -> Array:
        """Whether they are there twice for a moment. Under adapters they are often not moved."""
        copied = not self._floor.virtual and not self._on_gpu
        return (self.c.zero == 3) & (self.c.shards > 1) | (not self.model.adapters or copied)

    @property
    def _prefetch(self) -> Array:
        """In layers: the buffers that the next one is gathered from and into."""
        return (
            (self.c.zero == 3)
            * (self.c.shards > 1)
            * (1 + 1 / self.c.shards)
            * bool(self.model.adapters)
        )

    @cached_property
    def _reduces(self) -> Array:
        """Whether the fullest pass reduces its gradients. Below ZeRO-2 only the last one does."""
        return ((self.c.zero >= 2) | (self.c.micro_batches == 1)) & ~self.c.is_plain

    def _reducing(self, size: Array) -> Array:
        """A buffer, beside the gradients and then beside the result. A lone rank copies twice."""
        n, result = self.number, GRADIENT * (1 / self.c.shards + (self.c.shards == 1))
        each = np.where(self._reduces, GRADIENT + np.maximum(n, result), np.maximum(n, result - n))
        # A plain replica's first pass makes its sums, unless autograd's own will do.
        c = self.c
        sums = GRADIENT * (c.micro_batches == 1) * ((n < 4) | (c.dp * c.cp > 1))
        return size * np.where(c.is_plain, n + sums, each)

    @cached_property
    def _gradients(self) -> tuple[Array, Array]:
        """When the fullest backward pass begins, and when it ends."""
        c = self.c
        # What is on its way between HSDP's groups stays on the GPU for the pass, offload or not.
        staying = self._on_gpu | (c.shards < c.dp * c.cp)
        late = np.where(self._reduces, c.sharded_trained * staying, c.held_trained) * GRADIENT
        # If every forward pass comes first, there are gradients only once one pass is undone.
        undone = self._kept.micro_batch * (c.micro_batches <= self._kept.in_flight)
        kept = (c.micro_batches > 1) & (self._on_gpu | ~self._reduces)
        return np.maximum(late - undone, 0) * kept, late
