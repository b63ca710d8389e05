"""Why a set of degrees cannot work, in words that a user can act on."""

from collections.abc import Sequence

from orchestrator.config.schema import StrategyConfig
from orchestrator.planner.placement import capacity
from orchestrator.planner.shape import Node, Workload

AXES = ("dp", "pp", "tp")
Degrees = dict[str, int]


def least_degrees(strategy: StrategyConfig) -> Degrees:
    """The pins, and 1 for the rest. If these cannot work, nothing can."""
    return {axis: 1 if (pin := getattr(strategy, axis)) == "auto" else pin for axis in AXES}


def against_cluster(degrees: Degrees, nodes: Sequence[Node]) -> str | None:
    dp, pp, tp = (degrees[axis] for axis in AXES)
    largest, total = max((node.gpus for node in nodes), default=0), capacity(nodes, 1)
    if not total:
        return "The cluster has no free GPU."
    if tp > largest:
        return (
            f"strategy.tp={tp} needs {tp} GPUs on one node, as a TP group never leaves a node, "
            f"and the largest has {largest}. Lower strategy.tp, or use larger nodes."
        )
    if dp * pp * tp > capacity(nodes, tp):
        pins = " × ".join(f"strategy.{axis}={n}" for axis, n in degrees.items() if n > 1)
        whole = (
            "" if capacity(nodes, tp) == total else f", {capacity(nodes, tp)} in whole TP groups"
        )
        return (
            f"{pins} needs {dp * pp * tp} GPUs, and the cluster has {total}{whole}. "
            "Lower a degree, or add GPUs."
        )
    return None


def against_model(degrees: Degrees, work: Workload) -> str | None:
    pp, tp, layers = degrees["pp"], degrees["tp"], len(work.model.layers)
    if pp > layers:
        return (
            f"strategy.pp={pp} needs a layer for each stage, and the model has {layers}. Lower it."
        )
    for heads, kv_heads in sorted(work.model.heads):
        works = [n for n in range(1, heads + 1) if _splits_heads(n, heads, kv_heads)]
        if tp not in works:
            return (
                f"strategy.tp={tp} cannot split {heads} attention heads with {kv_heads} KV heads. "
                f"Choose from: {', '.join(map(str, works))}."
            )
    return None


def _splits_heads(tp: int, heads: int, kv_heads: int) -> bool:
    return heads % tp == 0 and (kv_heads % tp == 0 or tp % kv_heads == 0)
