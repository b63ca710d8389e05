"""What the planner knows of the model, and of the work that it is to do."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from math import inf
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from strategies.kernels.options import FastPath, KernelOptions
from strategies.layout import Feature


class Activations(NamedTuple):
    """The bytes that a forward pass keeps for each token. The first five are for each layer."""

    between: float
    """Outside the blocks that TP splits. Only sequence parallelism shares these out."""
    entering: float
    """In the blocks, yet whole on every TP rank: their inputs, above all."""
    inside: float
    mask: float
    """For each other token of the sequence. Every rank has all of it."""
    scores: float
    """For each other token too, where attention is not fused."""
    ends: float
    """Before and after the layers."""
    logit: float = 0.0
    """For each logit, before the loss: a soft cap keeps one."""

    @classmethod
    def typical(cls, width: int, columns: float, number: int) -> "Activations":
        """Those of a Llama. `number` is the bytes of a number in the arithmetic."""
        norm, inside = width * (4 + number), 2 * columns * number
        return cls(2 * norm, 2 * width * number, inside, 0, 0, norm + width * number)


@dataclass(frozen=True, eq=False)
class ModelShape:
    parameters: int
    layers: tuple[int, ...]
    """The parameters of each layer."""
    width: int
    vocabulary: int
    heads: frozenset[tuple[int, int]]
    """The query heads and KV heads of each kind of attention block."""
    head_width: int
    columns: float
    """The outputs, for one token, of the projections that open an average layer's blocks."""
    tied: bool = False
    experts: int = 0
    """In a layer."""
    top_k: int = 0
    """The experts that a token goes through."""
    in_experts: int = 0
    """Parameters, in all layers."""
    active: tuple[int, ...] | None = None
    """With experts: the parameters of each layer that one token goes through."""
    traced: Mapping[tuple[int, bool], Activations] | None = None
    """By the bytes of a number, and by whether the layers are compiled."""
    fused_loss: bool = False
    adapters: int = 0
    """Under LoRA, the parameters that are trained. They count among those of the layers."""

    @property
    def trained(self) -> int:
        return self.adapters or self.parameters

    @property
    def trained_inside(self) -> float:
        """The share of the layers' parameters."""
        return self.adapters / sum(self.layers) if self.adapters else 1.0

    @property
    def outside(self) -> int:
        """The parameters that are in no layer."""
        return self.parameters - sum(self.layers)

    @property
    def attention_width(self) -> int:
        return self.head_width * max((heads for heads, _ in self.heads), default=0)

    @property
    def kv_heads(self) -> int:
        return min((kv_heads for _, kv_heads in self.heads), default=0)

    def activations(self, number: int, *, compiled: bool = False) -> Activations:
        if self.traced:
            return self.traced[number, compiled]
        return Activations.typical(self.width, self.columns, number)

    def flops(self, tokens: float, targets: float, pairs: float) -> float:
        """Counts the arithmetic that a step needs, without padding, recompute and masked pairs.

        `pairs` are the pairs of a query and a key that attend, summed over the layers.
        """
        through_head = targets if self.fused_loss else tokens
        weights = tokens * sum(self.active or self.layers)
        weights += through_head * self.width * self.vocabulary
        return (4 if self.adapters else 6) * weights + 12 * self.attention_width * pairs


def attended_pairs(lengths: NDArray[Any], windows: Iterable[int | None]) -> int:
    """Counts the pairs in documents of these lengths, over layers with these sliding windows."""
    total = 0
    for window, layers in Counter(windows).items():
        seen = np.minimum(lengths, window) if window else lengths
        total += layers * int((seen * (seen + 1) // 2 + (lengths - seen) * seen).sum())
    return total


class RowSample(NamedTuple):
    """What some of a run's rows are like."""

    targets: float
    """The share of the tokens that are targets."""
    keys: float
    """The number of tokens that a token attends to, averaged over tokens and layers."""


@dataclass(frozen=True)
class Workload:
    model: ModelShape
    global_batch: int
    seq_len: int
    refusal: Callable[[Feature], str | None] = lambda _: None
    """Why a feature is not exact on this model, if it is not."""
    precision: str = "auto"
    most_gpus: float = inf
    disk: float = inf
    """The bytes that are free for offload."""
    kernels: KernelOptions = KernelOptions()
    may_compile: bool = False
    """`train.compile=auto` has left it to the planner to set `kernels.compile`."""
    steps: int | None = None
    """The length of the whole run, where it is known."""
    sample: RowSample | None = None
    """Without one, each row is taken for a single document in which every token is a target."""

    @property
    def typical_row(self) -> RowSample:
        return self.sample or RowSample(1.0, self.seq_len / 2)

    def without(self, paths: Collection[FastPath]) -> "Workload":
        """Returns the same work after these fast paths were dropped."""
        kernels = self.kernels.without(paths)
        return replace(
            self,
            model=replace(self.model, fused_loss=kernels.fused_loss is not None),
            kernels=kernels,
            may_compile=self.may_compile and "compiled layers" not in paths,
        )

    def number(self, *, virtual: bool) -> int:
        """The bytes of a number in the arithmetic."""
        return 4 if self.precision == "fp32" or (virtual and self.precision == "auto") else 2
