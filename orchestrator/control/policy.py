"""What to do when something happens. Pure: facts in, a decision out."""

from collections.abc import Iterator, Sequence
from dataclasses import fields, replace
from typing import Any, get_args

from orchestrator.config.schema import Config, ElasticConfig, StrategyConfig
from orchestrator.config.values import changed
from orchestrator.config.words import counted
from orchestrator.planner import rules
from orchestrator.planner.choose import ClusterTooSmall, NothingFits, choose
from orchestrator.planner.hardware import Node
from orchestrator.planner.placement import capacity
from orchestrator.planner.plan import Plan
from orchestrator.planner.shape import Workload
from strategies import Layout
from strategies.layout import Offload

WORTH_A_TRY = 1.15
WORTH_A_RESIZE = 0.95
"""Of the step time."""
DEGREES_BY_RELEASE = ("shard", "ep", "dp", "cp", "pp", "tp")
"""The order in which pins are let go. Fewer replicas leave the model's split as the user chose."""
MEANS_BY_COST = ("micro_batch", "pp_schedule", "sequence_parallel", "recompute", "zero")
"""And those that stand in the way of saving memory."""


def is_hopeless(strategy: StrategyConfig, largest_node: int) -> bool:
    """More nodes may come, and busy GPUs may be freed, but the nodes will not get larger."""
    return strategy.tp != "auto" and 0 < largest_node < strategy.tp


def is_worth_a_resize(new: Plan, current: Plan) -> bool:
    """Virtual GPUs stand in for real ones, so more of them count as faster."""
    if new.nodes[0].virtual:
        cost = get_args(Offload).index
        old, fresh = ((cost(p.layout.offload), -p.layout.gpus) for p in (current, new))
        return fresh < old
    return new.estimate.step_seconds < WORTH_A_RESIZE * current.estimate.step_seconds


def with_precision(config: Config, nodes: Sequence[Node]) -> Config:
    """It is chosen once, when a run first meets its GPUs."""
    if config.train.precision != "auto":
        return config
    half = "bf16" if all(node.bf16 for node in nodes) else "fp16"
    return changed(config, {"train.precision": "fp32" if nodes[0].virtual else half})


def replan(
    work: Workload,
    nodes: Sequence[Node],
    strategy: StrategyConfig,
    elastic: ElasticConfig,
    first: Layout | None = None,
) -> Plan:
    """At the start pins are orders. In mid-run they are preferences, unless they are to be kept.

    `first` is the layout that the run began with.
    """
    if (free := capacity(nodes, 1)) < (elastic.min_gpus or 0):
        raise ClusterTooSmall(
            f"The cluster has {counted(free, 'free GPU')}, and elastic.min_gpus is "
            f"{elastic.min_gpus}.",
            elastic.min_gpus,
        )
    if not first:
        return _first_plan(work, nodes, strategy)
    if not elastic.keep_pins:
        # Offload costs the most, so a run that began without it comes to it last.
        sparing = replace(strategy, offload="none") if first.offload == "none" else strategy
        for wish in _loosened(sparing, nodes):
            try:
                return choose(work, nodes, wish, advise=False)
            except ClusterTooSmall:
                continue
        strategy = StrategyConfig(offload_dir=strategy.offload_dir)
    return choose(work, nodes, strategy)


def _first_plan(work: Workload, nodes: Sequence[Node], strategy: StrategyConfig) -> Plan:
    """Whoever pins every degree may try a layout that is too large only by the estimate's error."""
    try:
        return choose(work, nodes, strategy)
    except NothingFits as error:
        miss = error.nearest
        if rules.is_all_pinned(strategy) and miss.estimate.fullness <= WORTH_A_TRY:
            return replace(miss, reason="It is as pinned, and may run out of memory.")
        raise


def _loosened(strategy: StrategyConfig, nodes: Sequence[Node]) -> Iterator[StrategyConfig]:
    """First only as far as the GPUs that are left ask. Then further, for memory."""
    degrees = [name for name in DEGREES_BY_RELEASE if rules.pin(strategy, name)]
    while degrees and rules.against_cluster(rules.least_degrees(strategy), nodes):
        strategy = _freed(strategy, degrees.pop(0))
    yield strategy
    for name in (*MEANS_BY_COST, *degrees):
        if getattr(strategy, name) != "auto":
            yield (strategy := _freed(strategy, name))


def _freed(strategy: StrategyConfig, name: str) -> StrategyConfig:
    """A degree that was above 1 stays asked for."""
    freed: dict[str, Any] = {name: "auto"}
    if name in DEGREES_BY_RELEASE and getattr(strategy, name) > 1 and strategy.uses != "auto":
        freed["uses"] = tuple(dict.fromkeys((*strategy.uses, name)))
    return replace(strategy, **freed)


def noting_changes(plan: Plan, previous: Layout | None) -> Plan:
    changes = [
        f"{field.name} from {before} to {after}"
        for field in fields(Layout)
        if previous and field.name != "stages"
        if (before := getattr(previous, field.name)) != (after := getattr(plan.layout, field.name))
    ]
    note = f" Changed: {', '.join(changes)}." if changes else ""
    return replace(plan, reason=plan.reason + note)
