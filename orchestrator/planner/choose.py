"""Choosing a layout and its placement: the fastest that fits, inside the preset and the pins."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from math import inf

from orchestrator.config.schema import StrategyConfig
from orchestrator.planner import advice, rules
from orchestrator.planner.estimate import Estimate
from orchestrator.planner.explain import explain
from orchestrator.planner.hardware import Node
from orchestrator.planner.placement import pools
from orchestrator.planner.plan import Plan
from orchestrator.planner.search import Search
from orchestrator.planner.shape import Workload
from strategies import UserError
from strategies.layout import Feature

WORTH_COMPILING_SECONDS = 120
"""Compiling takes up to about 40 s, and is expected to save a third of each step or more."""


class ClusterTooSmall(UserError):
    """The request would work with more GPUs: with at least `gpus`, as far as is known."""

    def __init__(self, message: str, gpus: int | None = None) -> None:
        super().__init__(message)
        self.gpus = gpus or 1


class NothingFits(ClusterTooSmall):
    def __init__(self, nearest: Plan, gpus: int | None = None) -> None:
        super().__init__(nearest.reason, gpus)
        self.nearest = nearest


def choose(
    work: Workload,
    nodes: Sequence[Node],
    strategy: StrategyConfig,
    runners_up: int = 0,
    *,
    advise: bool = True,
) -> Plan:
    """Pins are obeyed, or refused with a `UserError`. Advice takes some tenths of a second."""
    is_virtual = all(node.virtual for node in nodes)
    if is_virtual and any(node.gpu_memory < inf for node in nodes):
        # The cap on a virtual GPU's memory has to see every operation.
        work = replace(work, kernels=replace(work.kernels, compile=False))
    if is_virtual or not work.may_compile:
        return _choose(work, nodes, strategy, runners_up, advise=advise)
    compiled = replace(work, kernels=replace(work.kernels, compile=True))
    plan = _choose(compiled, nodes, strategy, runners_up, advise=advise)
    if work.steps and work.steps * plan.estimate.step_seconds < WORTH_COMPILING_SECONDS:
        with suppress(NothingFits):  # Uncompiled layers keep more activations.
            return _choose(work, nodes, strategy, runners_up, advise=False)
    return plan


def _choose(
    work: Workload,
    nodes: Sequence[Node],
    strategy: StrategyConfig,
    runners_up: int,
    *,
    advise: bool,
) -> Plan:
    least = rules.least_degrees(strategy)
    if problem := rules.against_model(least, work, strategy):
        raise UserError(problem)
    usable = [node for node in nodes if node.bf16 or work.precision not in ("bf16", "fp8")]
    if nodes and not usable:
        raise ClusterTooSmall("These GPUs have no bf16. Use others, or train.precision=fp16.")
    if problem := rules.against_cluster(least, usable):
        raise ClusterTooSmall(problem, rules.gpus(least))

    inside = strategy
    if advice.is_pp_alone_in_vain(work, usable, strategy):
        inside = replace(strategy, offload="none")
    # A check takes a second or so. So only what the best layouts need is checked.
    refused: set[Feature] = set()
    while True:
        search = Search(work, inside, pools(usable), frozenset(refused), 1 + runners_up)
        found = search.best() or [miss for miss in [search.nearest_miss()] if miss]
        if not (new := _refused(found) - refused):
            break
        refused |= new

    if not found:
        raise ClusterTooSmall(advice.no_room_for_ranks(least, usable))
    best, *others = found
    if not best.fits:
        reason, gpus = advice.nothing_fits(search, best) if advise else ("Nothing fits.", None)
        raise NothingFits(Plan(best, reason, tuple(nodes)), gpus)
    return Plan(best, explain(best, nodes, strategy, refused), tuple(nodes), tuple(others))


def _refused(found: Sequence[Estimate]) -> set[Feature]:
    """The first feature that one of these needs, and that is not exact on the model."""
    for one in found:
        for feature, _ in rules.features(vars(one.layout), one.work):
            if one.work.refusal(feature):
                return {feature}
    return set()
