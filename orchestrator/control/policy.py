"""What to do when something happens. Pure: facts in, a decision out."""

from collections.abc import Iterator, Sequence
from dataclasses import fields, replace
from typing import Any

from orchestrator.config.schema import ElasticConfig, Kind, StrategyConfig
from orchestrator.planner.choose import ClusterTooSmall, Plan, choose
from orchestrator.planner.shape import Node, Workload
from strategies import Layout

SURVIVED = ("worker_died", "node_died")
DEGREES_BY_RELEASE: tuple[Kind, ...] = ("shard", "ep", "dp", "cp", "pp", "tp")
"""The order in which pins are let go. Fewer replicas leave the model's split as the user chose."""


def should_restart(cause: str, failures_in_a_row: int, elastic: ElasticConfig) -> bool:
    """An error would only happen again, so only a loss of hardware is worth another try."""
    return cause in SURVIVED and failures_in_a_row <= elastic.max_restarts


def is_hopeless(strategy: StrategyConfig, largest_node: int) -> bool:
    """More nodes may come, and busy GPUs may be freed, but the nodes will not get larger."""
    return strategy.tp != "auto" and 0 < largest_node < strategy.tp


def replan(
    work: Workload,
    nodes: Sequence[Node],
    strategy: StrategyConfig,
    elastic: ElasticConfig,
    previous: Layout | None,
) -> Plan:
    """At the start pins are orders. In mid-run they are preferences, unless they are to be kept."""
    *stricter, loosest = [strategy] if not previous or elastic.keep_pins else _loosened(strategy)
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
