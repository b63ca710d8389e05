"""Choosing a layout and its placement, by simple rules, inside the preset and the pins."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

from orchestrator.config.schema import StrategyConfig
from orchestrator.planner import rules
from orchestrator.planner.placement import capacity, place
from orchestrator.planner.rules import Degrees
from orchestrator.planner.shape import Node, Workload
from orchestrator.planner.stages import balance
from strategies import Layout, UserError

MICRO_BATCH_TOKENS, SMALL_MICRO_BATCH_TOKENS = 4096, 512
STATE_SHARE = 0.6
"""Of a GPU's memory. The rest is left for activations."""


class ClusterTooSmall(UserError):
    """The request would work with more GPUs."""


@dataclass(frozen=True)
class Plan:
    layout: Layout
    nodes: tuple[Node, ...]
    """The node of each rank."""
    reason: str

    def to_dict(self) -> dict[str, Any]:
        return {"layout": self.layout.to_dict(), "gpus": self.layout.gpus, "reason": self.reason}


def choose(work: Workload, nodes: Sequence[Node], strategy: StrategyConfig) -> Plan:
    """Pins are obeyed, or refused with a `UserError`."""
    least = rules.least_degrees(strategy)
    if problem := rules.against_model(least, work):
        raise UserError(problem)
    if problem := rules.against_cluster(least, nodes):
        raise ClusterTooSmall(problem)
    memory = min((node.gpu_memory for node in nodes if node.gpu_memory), default=float("inf"))
    asked = () if strategy.uses == "auto" else strategy.uses

    def merit(option: tuple[Degrees, int]) -> tuple[Any, ...]:
        degrees, zero = option
        excess = max(_state_bytes(work, degrees, zero) - STATE_SHARE * memory, 0)
        in_use = [degrees[kind] > 1 for kind in asked]
        # `auto` splits the model only to make it fit.
        plain = bool(asked) or degrees["pp"] * degrees["tp"] == least["pp"] * least["tp"]
        return sum(in_use), -excess, plain, prod(degrees.values()), in_use, degrees["dp"], -zero

    zeros = (0, 1) if strategy.zero == "auto" else (strategy.zero,)
    options = [(degrees, zero) for degrees in _degrees(work, nodes, strategy) for zero in zeros]
    degrees, zero = max(options, key=merit)
    layout = Layout(
        dp=degrees["dp"],
        pp=degrees["pp"],
        tp=degrees["tp"],
        zero=zero,
        shard=degrees["dp"] if zero else 1,
        micro_batch=_micro_batch(work, degrees, strategy),
        stages=balance(work.model, degrees["pp"]),
    )
    return Plan(layout, place(layout, nodes), _explain(layout, work, nodes, strategy))


def _degrees(work: Workload, nodes: Sequence[Node], strategy: StrategyConfig) -> Iterator[Degrees]:
    """Every set of degrees that works, each with as many replicas as there is room and work for."""

    def choices(axis: str, most: int) -> Sequence[int]:
        if (pin := getattr(strategy, axis)) != "auto":
            return [pin]
        return (
            range(1, max(most, 1) + 1) if strategy.uses == "auto" or axis in strategy.uses else [1]
        )

    for tp in choices("tp", max(node.gpus for node in nodes)):
        for pp in choices("pp", len(work.model.layers)):
            dp = choices("dp", min(capacity(nodes, tp) // (tp * pp), work.global_batch))[-1]
            degrees = {"dp": dp, "pp": pp, "tp": tp}
            if not rules.against_cluster(degrees, nodes) and not rules.against_model(degrees, work):
                yield degrees


def _state_bytes(work: Workload, degrees: Degrees, zero: int) -> float:
    """On one GPU: a 16-bit weight, an fp32 gradient, and the master weight with two moments."""
    each = 6 + 12 / (degrees["dp"] if zero else 1)
    return each * work.model.parameters / (degrees["pp"] * degrees["tp"])


def _micro_batch(work: Workload, degrees: Degrees, strategy: StrategyConfig) -> int:
    if strategy.micro_batch != "auto":
        return strategy.micro_batch
    rows = -(-work.global_batch // degrees["dp"])
    size = rows // degrees["pp"]
    if degrees["pp"] > 1 and size * work.seq_len > SMALL_MICRO_BATCH_TOKENS:
        size //= 2  # more micro-batches keep a pipeline busier
    return max(min(size, MICRO_BATCH_TOKENS // work.seq_len), 1)


def _explain(
    layout: Layout, work: Workload, nodes: Sequence[Node], strategy: StrategyConfig
) -> str:
    total = capacity(nodes, 1)
    share = f"{layout.gpus} of {total} GPUs" if layout.gpus < total else "every GPU"
    reason = f"strategy={strategy.name} uses {share}."
    if strategy.uses == "auto":
        reason += " It splits no more than the model's state needs in order to fit."
    for axis in () if strategy.uses == "auto" else strategy.uses:
        if getattr(layout, axis) == 1 and getattr(strategy, axis) == "auto":
            doubled = {kind: getattr(layout, kind) for kind in rules.AXES} | {axis: 2}
            cause = "the model" if rules.against_model(doubled, work) else "the cluster"
            cause = "the batch" if axis == "dp" and work.global_batch == 1 else cause
            reason += f" {axis.upper()} drops to 1, as {cause} allows no more."
    return reason
