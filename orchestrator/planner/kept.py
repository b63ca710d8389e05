"""The bytes that a rank's forward passes keep for its backward passes, under a layout."""

from functools import cached_property

import numpy as np

from orchestrator.planner.layouts import Array, Layouts
from orchestrator.planner.shape import Activations
from strategies.kernels.options import LOGITS_PER_CHUNK, MAX_CHUNKS


class Kept:
    def __init__(self, layouts: Layouts, *, virtual: bool) -> None:
        self.c, self.model, self._virtual = layouts, layouts.work.model, virtual
        self.number = layouts.work.number(virtual=virtual)
        self._each = self._activations()
        self.tokens = np.minimum(layouts.micro_batch, layouts.rows) * layouts.work.seq_len
        self.own_tokens = self.tokens / layouts.cp

    def _activations(self) -> Activations:
        kernels, each = self.c.work.kernels, self.model.activations(self.number)
        if kernels.compile:
            pairs = zip(self.model.activations(self.number, compiled=True), each, strict=True)
            each = Activations._make(np.where(self.c.is_compiled, *pair) for pair in pairs)
        # On CUDA, `transformers` hands grouped heads in fp32 to the kernel that keeps all scores.
        heads = max((heads for heads, kv_heads in self.model.heads if heads > kv_heads), default=0)
        is_quadratic = self.number == 4 and not self._virtual and not kernels.fused_attention
        if is_quadratic and not np.any(each.mask) and not np.any(each.scores):
            each = each._replace(scores=4 * heads)
        return each

    @cached_property
    def all_in_flight(self) -> Array:
        return self.in_flight * self.micro_batch + self._passes_behind * self.owed

    @cached_property
    def _passes_behind(self) -> Array:
        return np.minimum(self.c.share.rank, self.c.micro_batches - self.in_flight)

    @cached_property
    def owed(self) -> Array:
        """What zero-bubble keeps of a pass for later: both sides of each projection."""
        c, share, width = self.c, self.c.share, self.model.width
        numbers = 4 * width * share.layers + (share.in_layers - share.in_experts) / width / c.tp
        return self.own_tokens * numbers * self.number * (c.pp_schedule == "zero_bubble")

    @cached_property
    def in_flight(self) -> Array:
        """The micro-batches whose activations a rank holds at once."""
        c = self.c
        behind = c.pp - 1 - c.share.rank
        interleaved = (2 * behind + (c.chunks - 1) * c.pp + 1) / c.chunks
        count = np.where(c.chunks > 1, interleaved, behind + 1)
        return np.where(
            c.pp_schedule == "gpipe", c.micro_batches, np.minimum(count, c.micro_batches)
        )

    @cached_property
    def _whole_layer(self) -> Array:
        """What a layer keeps without recompute."""
        c, kept, seq_len = self.c, self._each, self.c.work.seq_len
        each = kept.between / c.tp_slices + kept.entering + c.kv_copied * self.number
        # Under CP, attention's output is kept both before and after its all-to-all.
        exchanged = self.model.attention_width * self.number * (c.cp > 1)
        each = each + (kept.inside + exchanged + kept.scores * seq_len) / c.tp
        return self.own_tokens * each + self._mask * (c.cp == 1)

    @cached_property
    def _mask(self) -> Array:
        return self.tokens * self.c.work.seq_len * self._each.mask

    @cached_property
    def _dear_inside(self) -> Array:
        """The numbers that selective recompute keeps inside a layer's blocks, for each token."""
        return (self.model.columns + self.model.attention_width) / self.c.tp + self.c.kv_copied

    @cached_property
    def layer(self) -> Array:
        c, model = self.c, self.model
        results = self._dear_inside + model.width * (1 + max(model.top_k, 1))
        numbers = model.width / c.tp_slices + results * (c.recompute == "selective")
        recomputed = self.own_tokens * numbers * self.number
        return np.where(c.recompute == "none", self._whole_layer, recomputed)

    @cached_property
    def layer_at_work(self) -> Array:
        """What a layer takes beyond that, in its backward pass."""
        c, model = self.c, self.model
        gradients = self.own_tokens * self.number * (model.columns / 2 / c.tp + 2 * model.width)
        there = self.own_tokens * self.number * self._dear_inside * (c.recompute == "selective")
        return gradients + (self._whole_layer - there) * (c.recompute != "none")

    @cached_property
    def micro_batch(self) -> Array:
        c, share = self.c, self.c.share
        ends = self.tokens * self._each.ends * share.has_head
        return share.layers * self.layer + ends + self._mask * (c.cp > 1)

    @cached_property
    def logits(self) -> tuple[Array, Array]:
        """In the loss, and at other times."""
        c = self.c
        count = self.own_tokens * self.model.vocabulary / c.tp * c.share.has_head
        others = np.where(c.pp_schedule == "gpipe", c.micro_batches - 1, 0)
        waiting = count * (4 + self._each.logit) * others
        copy = 0 if self._virtual else self.number % 4  # CUDA's logsumexp makes one more
        in_loss = np.where(c.tp == 1, 12, 8 + copy) + self._each.logit
        # The fused loss holds a chunk of logits and its results. Uncompiled, it adds an fp32 copy.
        chunk = count / np.minimum(count // LOGITS_PER_CHUNK + 1, MAX_CHUNKS)
        hidden = 3 * self.own_tokens * self.model.width * c.share.has_head
        each = self.number if c.work.kernels.compile else 4 + self.number % 4
        if self.model.fused_loss:
            return chunk * each + (hidden + self.head_gradient) * self.number, 0 * waiting
        return waiting + count * in_loss, waiting

    @cached_property
    def head_gradient(self) -> Array:
        """Its numbers."""
        model = self.model
        return (
            self.c.share.has_head
            * model.width
            * model.vocabulary
            * (not model.adapters)
            / self.c.tp
        )
