"""What to do when something happens. Pure: facts in, a decision out."""

from collections.abc import Iterator, Sequence
from dataclasses import fields, replace
from typing import Any

from orchestrator.config.schema import Config, ElasticConfig, Kind, StrategyConfig
from orchestrator.config.values import changed
from orchestrator.planner import rules
from orchestrator.planner.choose import ClusterTooSmall, NothingFits, choose
from orchestrator.planner.hardware import Node
from orchestrator.planner.plan import Plan
from orchestrator.planner.shape import Workload
from strategies import Layout

WORTH_A_TRY = 1.15
SURVIVED = ("worker_died", "node_died")
DEGREES_BY_RELEASE: tuple[Kind, ...] = ("shard", "ep", "dp", "cp", "pp", "tp")
"""The order in which pins are let go. Fewer replicas leave the model's split as the user chose."""


def should_restart(cause: str, failures_in_a_row: int, elastic: ElasticConfig) -> bool:
    """An error would only happen again, so only a loss of hardware is worth another try."""
    return cause in SURVIVED and failures_in_a_row <= elastic.max_restarts


def is_hopeless(strategy: StrategyConfig, largest_node: int) -> bool:
    """More nodes may come, and busy GPUs may be freed, but the nodes will not get larger."""
    return strategy.tp != "auto" and 0 < largest_node < strategy.tp


def with_precision(config: Config, nodes: Sequence[Node]) -> Config:
    """It is chosen once, when a run first meets its GPUs."""
    if config.train.precision != "auto":
        return config
    half = "bf16" if all(node.bf16 for node in nodes) else "fp16"
    return changed(config, {"train.precision": "fp32" if nodes[0].virtual else half})


def first_plan(work: Workload, nodes: Sequence[Node], strategy: StrategyConfig) -> Plan:
    """Whoever pins every degree may try a layout that is too large only by the estimate's error."""
    try:
        return choose(work, nodes, strategy)
    except NothingFits as error:
        miss = error.nearest
        if rules.is_all_pinned(strategy) and miss.estimate.fullness <= WORTH_A_TRY:
            return replace(miss, reason="It is as pinned, and may run out of memory.")
        raise


def replan(
    work: Workload,
    nodes: Sequence[Node],
    strategy: StrategyConfig,
    elastic: ElasticConfig,
    previous: Layout | None,
) -> Plan:
    """At the start pins are orders. In mid-run they are preferences, unless they are to be kept."""
    if not previous:
        return first_plan(work, nodes, strategy)
    *stricter, loosest = [strategy] if elastic.keep_pins else _loosened(strategy)
    for wish in stricter:
        try:
            return _noting_changes(choose(work, nodes, wish), previous)
        except ClusterTooSmall:
            continue
    return _noting_changes(choose(work, nodes, loosest), previous)


def _loosened(strategy: StrategyConfig) -> Iterator[StrategyConfig]:
    yield strategy
    for axis in DEGREES_BY_RELEASE:
        if getattr(strategy, axis) != "auto":
            uses = strategy.uses
            if uses != "auto" and axis not in uses and getattr(strategy, axis) > 1:
                uses = (*uses, axis)
            freed: dict[str, Any] = {"uses": uses, axis: "auto"}
            yield (strategy := replace(strategy, **freed))


def _noting_changes(plan: Plan, previous: Layout | None) -> Plan:
    changes = [
        f"{field.name} from {before} to {after}"
        for field in fields(Layout)
        if previous and field.name != "stages"
        if (before := getattr(previous, field.name)) != (after := getattr(plan.layout, field.name))
    ]
    return (
        replace(plan, reason=f"{plan.reason} Changed: {', '.join(changes)}.") if changes else plan
    )
