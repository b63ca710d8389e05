"""This module decides whether two computations of a step differ by more than rounding.

A replay with a shift gives each replica the rows of another. A result is therefore compared by its
home rank: the rank that does the same work when there is no shift. The ranks gather only their
findings, so a rank's part of a comparison does not grow with the cluster.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from strategies import Layout

Kind = Literal["activation", "gradient", "weight", "loss", "message"]
Gather = Callable[[float], list[list[float]]]  # This is `Trainer.all_gather_scalars`.
NEGLIGIBLE_SHARE = 0.03
"""A norm counts as at least this share of the largest of its kind. Some gradients are zero in exact
arithmetic, such as that of the keys' bias, so their computed value is pure rounding error."""
DISTANCE_FACTOR, ROUTED_DISTANCE_FACTOR = 10, 25
"""Rounding moves a tensor much more than it changes its norm, so the distance may be this many
times the tolerance. The second factor is for activations whose tokens may go to other experts."""
WEIGHT_FACTOR = 5
"""The norm of a weight's gradient may differ by this many times the tolerance. In a pretrained
model a few elements make up most of it, so their rounding errors do not average out."""
MIN_LOSS_TOKENS = 64  # A summed loss counts as at least this many nats, or one for each target.


class Tolerance(NamedTuple):
    """These are the largest relative differences of a norm that rounding explains."""

    forward: float  # This holds for the loss, and for a layer whose input was exactly the same.
    backward: float  # This holds if the forward passes gave exactly the same numbers.
    after_inexact_forward: float
    """Later layers and gradients amplify a rounded activation. A pretrained model has some huge
    activations that a late layer cancels, and a token may go to another expert."""


TOLERANCES = {
    "fp32": Tolerance(1e-3, 1e-3, 0.05),
    "fp16": Tolerance(0.01, 0.02, 1.0),
    "bf16": Tolerance(0.02, 0.05, 1.0),
    "fp8": Tolerance(0.1, 0.25, 1.0),
}


class Label(NamedTuple):
    name: str
    kind: Kind  # A `weight` is a weight's gradient, and a `message` is a collective's tensor.
    is_forward: bool = False
    is_received: bool = False  # If true, other ranks computed the tensor.
    is_pooled: bool = False  # If true, the tensor covers the tokens of a whole EP group.


class Entry(NamedTuple):
    label: Label
    norm: float
    total: float  # This is the sum of the elements. It helps to find where an error began.
    sketch: Sequence[float] = ()
    """These random projections show errors that keep the norm. Only a detailed trace has them."""


Summary = dict[Label, Entry]


def summarise(entries: Iterable[Entry]) -> Summary:
    """Returns one entry for each label, over all micro-batches. Messages are left out."""
    by_label = defaultdict(list)
    for entry in entries:
        if entry.label.kind != "message":
            by_label[entry.label].append(entry)
    summary = {}
    for label, group in by_label.items():
        _, norms, totals, sketches = zip(*group, strict=True)
        sketch = [sum(values) for values in zip(*filter(None, sketches), strict=True)]
        summary[label] = Entry(label, math.hypot(*norms), sum(totals), sketch)
    return summary


def distance(a: Entry, b: Entry, floor: float) -> float:
    """Estimates the norm of two tensors' difference, as a share of their size or of `floor`."""
    if not a.sketch or not b.sketch:
        return 0.0
    norm = max(a.norm, b.norm, floor) * math.sqrt(len(a.sketch))
    gap, scale = math.dist(a.sketch, b.sketch), max(norm, math.hypot(*a.sketch))
    return gap / scale if scale and math.isfinite(gap + scale) else 0.0


def deviation(a: float, b: float, floor: float = 0.0) -> float:
    """Returns the difference of two norms as a share of the smaller one, or of `floor`."""
    if not math.isfinite(a) or not math.isfinite(b):
        return math.inf if math.isfinite(a) or math.isfinite(b) else 0.0
    if a == b:
        return 0.0
    return abs(a - b) / scale if (scale := max(min(a, b), floor)) else math.inf


def floor_of(a: Iterable[float], b: Iterable[float]) -> float:
    """Returns the size below which a norm is negligible beside those of both computations."""
    largest = (max(filter(math.isfinite, norms), default=0.0) for norms in (a, b))
    return NEGLIGIBLE_SHARE * min(largest)


@dataclass(frozen=True)
class Outcome:
    """This is what a rank knows about one computation of a step."""

    shift: int  # Replica r computed the rows of replica r + shift.
    summary: Summary  # This describes the work whose home is this rank.
    norm_shares: Sequence[float]  # Each rank has the norm of its shards of the reduced gradient.
    is_detailed: bool
    has_overflowed: bool  # If true, fp16's loss scale was too high, so the gradients say nothing.


@dataclass(frozen=True)
class Comparison:
    """This class compares the outcomes of one step. All ranks must make the same calls."""

    layout: Layout
    tolerance: Tolerance
    targets: int  # This counts the target tokens of the global batch.
    has_experts: bool
    gather: Gather

    def agree(self, a: Outcome, b: Outcome) -> bool:
        return not self.differing_work(a, b) and not self.differing_shares(a, b)

    def differing_work(self, a: Outcome, b: Outcome) -> dict[int, float]:
        """Maps each home rank whose own numbers differ to their largest deviation."""
        beyond = [found for found, limit in self.deviations(a, b) if found > limit]
        (largest,) = self.gather(max(beyond, default=0.0))
        return {home: difference for home, difference in enumerate(largest) if difference}

    def differing_shares(self, a: Outcome, b: Outcome) -> list[int]:
        """Returns the ranks whose shards of the reduced gradient differ."""
        tolerance = WEIGHT_FACTOR * self.backward_tolerance(a, b)
        floor = floor_of(a.norm_shares, b.norm_shares)
        pairs = enumerate(zip(a.norm_shares, b.norm_shares, strict=True))
        return [rank for rank, pair in pairs if deviation(*pair, floor) > tolerance]

    def deviations(self, a: Outcome, b: Outcome) -> list[tuple[float, float]]:
        """Returns the difference and the tolerance of each tensor in this rank's work."""
        floors, backward, found = self.floors(a, b), self.backward_tolerance(a, b), []
        has_same_input = a.is_detailed and b.is_detailed  # Other traces do not show the layers.
        for label, entry in a.summary.items():
            if label not in b.summary or not self.is_comparable(label, a, b):
                continue
            difference = self.difference(entry, b.summary[label], floors.get(label.kind, 0.0))
            if not label.is_forward:
                found.append((difference, backward))
                continue
            is_strict = label.kind == "loss" or (has_same_input and not label.is_received)
            limit = self.tolerance.forward if is_strict else self.tolerance.after_inexact_forward
            found.append((difference, limit))
            has_same_input &= not difference
        return found

    def difference(self, a: Entry, b: Entry, floor: float) -> float:
        """Returns how much two tensors differ, in the units of the tolerance."""
        is_routed = self.has_experts and a.label.is_forward
        factor = ROUTED_DISTANCE_FACTOR if is_routed else DISTANCE_FACTOR
        in_norm = deviation(a.norm, b.norm, floor)
        in_norm /= WEIGHT_FACTOR if a.label.kind == "weight" else 1
        return max(in_norm, distance(a, b, floor) / factor)

    def floors(self, a: Outcome, b: Outcome) -> dict[Kind, float]:
        gradients: tuple[Kind, ...] = "weight", "gradient"
        summaries = a.summary, b.summary
        floors = {
            kind: floor_of(
                *([x.norm for x in each.values() if x.label.kind == kind] for each in summaries)
            )
            for kind in gradients
        }
        return floors | {"loss": max(self.targets / self.layout.dp, MIN_LOSS_TOKENS)}

    def is_comparable(self, label: Label, a: Outcome, b: Outcome) -> bool:
        return not label.is_pooled or self.pairs_experts(a, b)

    def pairs_experts(self, a: Outcome, b: Outcome) -> bool:
        """Returns whether each home rank's rows met the same experts in both computations."""
        return (a.shift - b.shift) % self.layout.ep == 0

    def has_exact_forward(self, a: Outcome, b: Outcome) -> bool:
        is_inexact = any(
            self.difference(entry, b.summary[label], 0.0)
            for label, entry in a.summary.items()
            if label.is_forward and label in b.summary
        )
        return not any(self.gather(is_inexact)[0])

    def backward_tolerance(self, a: Outcome, b: Outcome) -> float:
        if a.has_overflowed or b.has_overflowed:
            return math.inf
        is_exact = self.has_exact_forward(a, b)
        return self.tolerance.backward if is_exact else self.tolerance.after_inexact_forward


def home_ranks(layout: Layout, shift: int) -> list[int]:
    """Returns, for each rank, the home rank of the work that it does under a shift."""
    ranks = {layout.position(rank): rank for rank in range(layout.gpus)}
    return [ranks[at._replace(dp=(at.dp + shift) % layout.dp)] for at in ranks]
