"""Choosing a layout and its placement, by simple rules, inside the preset and the pins."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from math import gcd, lcm
from typing import Any, NamedTuple, TypeVar

from orchestrator.config.schema import StrategyConfig
from orchestrator.planner import rules
from orchestrator.planner.memory import bytes_per_parameter
from orchestrator.planner.placement import capacity, place
from orchestrator.planner.rules import Degrees, pin
from orchestrator.planner.shape import Node, Workload
from orchestrator.planner.stages import balance
from strategies import Layout, UserError
from strategies.layout import Offload

MICRO_BATCH_TOKENS, SMALL_MICRO_BATCH_TOKENS = 4096, 512
STATE_SHARE = 0.6
"""Of a GPU's memory. The rest is left for activations."""
T = TypeVar("T")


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


class _Option(NamedTuple):
    degrees: Degrees
    zero: int
    offload: Offload


def choose(work: Workload, nodes: Sequence[Node], strategy: StrategyConfig) -> Plan:
    """Pins are obeyed, or refused with a `UserError`."""
    least = rules.least_degrees(strategy)
    if problem := rules.against_model(least, work, strategy):
        raise UserError(problem)
    if problem := rules.against_cluster(least, nodes):
        raise ClusterTooSmall(problem)

    zeros = _allowed(strategy.zero, [3] if strategy.offload in ("cpu", "disk") else range(4))
    offloads: Sequence[Offload] = _allowed(strategy.offload, ["none", "cpu"])
    options = [
        _Option(degrees if zero else degrees | {"shard": 1}, zero, offload)
        for degrees, zero, offload in product(_degrees(work, nodes, strategy), zeros, offloads)
        if zero or least["shard"] == 1
    ]
    options.sort(key=lambda option: _merit(option, work, nodes, strategy), reverse=True)
    degrees, zero, offload = best = next(
        option for option in options if not rules.against_model(option.degrees, work, strategy)
    )
    fixed: dict[str, Any] = {
        name: value
        for name in ("pp_schedule", "recompute")
        if (value := getattr(strategy, name)) != "auto"
    }
    fixed |= degrees
    layout = Layout(
        **fixed,
        zero=zero,
        offload=offload,
        micro_batch=pin(strategy, "micro_batch") or _micro_batch(work, degrees),
        sequence_parallel=strategy.sequence_parallel is True and degrees["tp"] > 1,
        stages=balance(work.model, rules.stage_count(degrees, strategy)),
    )
    return Plan(layout, place(layout, nodes), _explain(best, work, nodes, strategy))


def _allowed(setting: Any, free: Sequence[T]) -> Sequence[T]:
    return free if setting == "auto" else [setting]


def _asked(strategy: StrategyConfig) -> tuple[str, ...]:
    """The kinds that are to have a degree of at least 2."""
    kinds: tuple[str, ...] = () if strategy.uses == "auto" else strategy.uses
    return (*kinds, "tp") if strategy.sequence_parallel is True and "tp" not in kinds else kinds


def _degrees(work: Workload, nodes: Sequence[Node], strategy: StrategyConfig) -> Iterator[Degrees]:
    """Every set of degrees that fits the cluster and the model's shape."""
    free = {*_asked(strategy), *(("dp", "pp", "tp") if strategy.uses == "auto" else ())}

    def choices(kind: str, most: int) -> Sequence[int]:
        return _allowed(
            getattr(strategy, kind), range(1, (max(most, 1) if kind in free else 1) + 1)
        )

    largest = max(node.gpus for node in nodes)
    heads = min((heads for heads, _ in work.model.heads), default=1)
    for tp, pp, ep in product(
        choices("tp", largest),
        choices("pp", len(work.model.layers)),
        choices("ep", work.model.experts),
    ):
        for cp in choices("cp", heads // tp):
            step = lcm(ep, pin(strategy, "shard") or 1)
            room = min(capacity(nodes, tp) // (tp * pp * cp), work.global_batch)
            dp = pin(strategy, "dp") or max(choices("dp", room)[-1] // step, 1) * step
            shard = pin(strategy, "shard") or dp
            if "shard" in free and not pin(strategy, "shard"):
                shard = _shard_group(dp, largest // (tp * cp))
            degrees = {"dp": dp, "pp": pp, "tp": tp, "cp": cp, "ep": ep, "shard": shard}
            fits = dp % step == 0 and not rules.against_cluster(degrees, nodes)
            if fits and not rules.against_shape(degrees, work, strategy):
                yield degrees


def _shard_group(dp: int, on_a_node: int) -> int:
    """For HSDP: the largest group inside a node that leaves at least two groups."""
    sizes = [size for size in range(2, dp) if dp % size == 0]
    return max((size for size in sizes if size <= on_a_node), default=min(sizes, default=dp))


def _in_use(kind: str, degrees: Degrees) -> bool:
    return degrees[kind] > 1 and (kind != "shard" or degrees["shard"] < degrees["dp"])


def _excess(option: _Option, work: Workload, nodes: Sequence[Node]) -> float:
    """The bytes by which the state passes its share of the smallest GPU."""
    (degrees, zero, offload), model = option, work.model
    layer = max(model.layers) * degrees["pp"] / model.parameters
    outside = (1 - sum(model.layers) / model.parameters) * max(degrees["pp"] / 2, 1)
    number = 4 if nodes[0].virtual else 2

    def size(parameters: float, shard: int) -> float:
        each = bytes_per_parameter(zero, shard * degrees["cp"], offload, number, layer, outside)
        return each * parameters / (degrees["pp"] * degrees["tp"])

    ep, shard = degrees["ep"], degrees["shard"]
    state = size(model.parameters - model.in_experts, shard)
    state += size(model.in_experts / ep, shard // gcd(shard, ep))
    memory = min((node.gpu_memory for node in nodes if node.gpu_memory), default=float("inf"))
    return max(state - STATE_SHARE * memory, 0)


def _merit(
    option: _Option, work: Workload, nodes: Sequence[Node], strategy: StrategyConfig
) -> tuple[Any, ...]:
    """What the preset asks for; then what fits; then the least machinery, on the most GPUs."""
    degrees, zero, offload = option
    in_use = [_in_use(kind, degrees) for kind in _asked(strategy)]
    plain = strategy.uses != "auto" or all(
        degrees[kind] == 1 or pin(strategy, kind) or kind in _asked(strategy)
        for kind in ("pp", "tp")
    )
    sizes = rules.gpus(degrees), in_use, degrees["dp"], degrees["ep"]
    return sum(in_use), -_excess(option, work, nodes), offload == "none", plain, *sizes, -zero


def _micro_batch(work: Workload, degrees: Degrees) -> int:
    size = -(-work.global_batch // degrees["dp"]) // degrees["pp"]
    if degrees["pp"] > 1 and size * work.seq_len > SMALL_MICRO_BATCH_TOKENS:
        size //= 2  # more micro-batches keep a pipeline busier
    size = min(size, MICRO_BATCH_TOKENS * degrees["cp"] // work.seq_len)
    return size if size > 1 and not work.refusal("batching") else 1


def _explain(
    option: _Option, work: Workload, nodes: Sequence[Node], strategy: StrategyConfig
) -> str:
    degrees = option.degrees
    used, total = rules.gpus(degrees), capacity(nodes, 1)
    share = f"{used} of {total} GPUs" if used < total else "every GPU"
    notes = [f"strategy={strategy.name} uses {share}."]
    if strategy.uses == "auto":
        notes.append("It splits only as far as memory asks.")
    notes += [
        _why_not(kind, option, work, strategy)
        for kind in _asked(strategy)
        if not _in_use(kind, degrees) and not pin(strategy, kind)
    ]
    if strategy.pp_schedule != "auto" and degrees["pp"] == 1:
        notes.append("There is no pipeline for the schedule to order.")
    if option.offload != "none" and strategy.offload == "auto":
        notes.append("The state is offloaded to host memory, as the GPUs have too little room.")
    if _excess(option, work, nodes):
        notes.append(f"It may not fit: the state takes more than {STATE_SHARE:.0%} of a GPU.")
    return " ".join(notes)


def _why_not(kind: str, option: _Option, work: Workload, strategy: StrategyConfig) -> str:
    degrees = option.degrees
    if kind == "shard":
        cause = "the replicas do not divide into groups" if option.zero else "nothing is sharded"
        return f"There are no HSDP groups, as {cause}."
    if kind == "dp" and work.global_batch == 1:
        cause = "the batch allows no more"
    elif rules.against_shape(degrees | {kind: 2}, work, strategy):
        cause = "the model allows no more"
    elif rules.against_model(degrees | {kind: 2}, work, strategy):
        cause = "it would not be exact on this model"
    elif kind == "ep":
        cause = f"it must divide both DP {degrees['dp']} and the {work.model.experts} experts"
    else:
        cause = "the cluster allows no more"
    return f"{kind.upper()} drops to 1, as {cause}."
