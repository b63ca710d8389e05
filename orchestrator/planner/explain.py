"""Why a layout was chosen, in plain words."""

from collections.abc import Collection, Iterator, Sequence
from math import inf

from orchestrator.config.schema import StrategyConfig
from orchestrator.config.words import in_bytes
from orchestrator.planner import rules
from orchestrator.planner.estimate import Estimate
from orchestrator.planner.hardware import Node
from orchestrator.planner.memory import whole_state
from orchestrator.planner.placement import capacity
from strategies.layout import Feature

FAST_NETWORK = 40e9 / 8
"""For each GPU. It only names the case: the choice comes from the speeds themselves."""


def explain(
    best: Estimate, nodes: Sequence[Node], strategy: StrategyConfig, refused: Collection[Feature]
) -> str:
    sentences = [
        _case(best, nodes),
        *_choices(best, strategy),
        *_placement(best),
        *_idle(best, nodes, strategy),
        *_dropped(best, strategy, refused),
    ]
    if unusable := sorted(set(refused) - set(rules.asked(strategy))):
        sentences.append(f"Not exact on this model, and left out: {', '.join(unusable)}.")
    return " ".join(sentences)


def _case(best: Estimate, nodes: Sequence[Node]) -> str:
    model, floor = best.work.model, best.pool.floor
    number = best.work.number(virtual=floor.virtual)
    state, layer = whole_state(model, number)
    if layer > floor.gpu_memory:
        return f"The largest layer does not fit one GPU: its state alone is {in_bytes(layer)}."
    if floor.virtual and floor.gpu_memory == inf:
        return f"Virtual GPUs share their host's memory, and the state is {in_bytes(state)}."
    if state <= floor.gpu_memory:
        return f"The model fits one GPU: its state is {in_bytes(state)}."
    inside = "with NVLink" if floor.speeds.nvlink > floor.speeds.pcie else "without NVLink"
    network = "fast" if floor.speeds.network >= FAST_NETWORK else "slow"
    where = f"are several nodes on a {network} network" if nodes[1:] else f"is one node, {inside}"
    return f"The model does not fit one GPU, as its state is {in_bytes(state)}, and there {where}."


def _choices(best: Estimate, strategy: StrategyConfig) -> Iterator[str]:
    layout, seconds = best.layout, best.seconds

    def share(part: str) -> str:
        fraction = seconds[part] / best.step_seconds
        return f"{fraction:.0%}" if fraction >= 0.005 else "under 1%"

    if layout.dp * layout.cp > 1:
        name = f"ZeRO-{layout.zero}" if layout.zero else "DDP"
        does = ["copies the state", "shards the optimizer", "shards optimizer and gradients"]
        what = [*does, "shards all the state"][layout.zero]
        yield f"{name} {what}, and its traffic costs {share('replica_traffic')} of the step."
    elif layout.zero > 1 and layout.offload != "none":
        what = "gradients" if layout.zero == 2 else "weights and gradients"
        yield f"ZeRO-{layout.zero} moves {what} on and off the GPU a layer at a time."
    if layout.dp > best.work.global_batch:
        yield f"Only {best.work.global_batch} of the replicas get a sequence in each step."
    if kinds := [kind.upper() for kind in ("tp", "cp", "ep") if getattr(layout, kind) > 1]:
        yield f"Splitting each layer by {' and '.join(kinds)} costs {share('layer_traffic')}."
    if layout.pp > 1:
        yield f"The pipeline's bubble and handovers cost {share('pipeline')}."
    if layout.recompute != "none" and strategy.recompute == "auto":
        without = best.but(recompute="none").memory["peak"]
        yield f"Without recompute it would take {in_bytes(without)} of a GPU."
    if layout.offload != "none" and strategy.offload == "auto":
        where = "host memory" if layout.offload == "cpu" else "disk, as the hosts are too small too"
        yield (
            f"Nothing else fits these nodes, so the state is offloaded to {where}, "
            f"which costs {share('offload')}."
        )


def _placement(best: Estimate) -> Iterator[str]:
    links = best.links
    groups = {"TP": links.tp, "CP": links.cp, "EP": links.ep, "ZeRO's shards": links.shard}
    groups |= {"DP": links.replicate, "the pipeline": links.pp}
    used = {name: link.nodes.item() > 1 for name, link in groups.items() if link.size.item() > 1}
    near, far = ([name for name in used if used[name] == crosses] for crosses in (False, True))
    if near and far:
        yield f"Inside a node: {', '.join(near)}. Between nodes: {', '.join(far)}."


def _idle(best: Estimate, nodes: Sequence[Node], strategy: StrategyConfig) -> Iterator[str]:
    layout, total = best.layout, capacity(nodes, 1)
    if layout.gpus == total:
        return
    if best.work.most_gpus < total:
        cause = f"elastic.max_gpus is {best.work.most_gpus}"
    elif strategy.uses != "auto":
        cause = f"strategy={strategy.name} has no better use for them"
    elif strategy != StrategyConfig(offload_dir=strategy.offload_dir):
        cause = "no layout on more would be faster with these pins"
    elif best.work.precision == "bf16" and not all(node.bf16 for node in nodes):
        cause = "some have no bf16"
    elif len(best.pool.nodes) < len(nodes):
        cause = "the weaker nodes would hold the others up"
    else:
        cause = "no layout on more would be faster"
    yield f"It uses {layout.gpus:,} of {total:,} GPUs and leaves the rest idle, as {cause}."
    if best.work.global_batch < 2 * layout.dp * layout.pp:
        yield f"A train.global_batch above {best.work.global_batch} would give them more to do."


def _dropped(
    best: Estimate, strategy: StrategyConfig, refused: Collection[Feature]
) -> Iterator[str]:
    """The kinds that the preset asks for, and that could not be had."""
    layout, work = best.layout, best.work
    degrees = {kind: getattr(layout, kind) for kind in (*rules.AXES, *rules.WITHIN_DP)}
    by_cause: dict[str, list[str]] = {}
    for kind in (kind for kind in rules.asked(strategy) if not rules.pin(strategy, kind)):
        if kind == "shard" and not 1 < layout.shard < layout.dp:
            why = "the replicas do not divide into groups" if layout.zero else "nothing is sharded"
            yield f"There are no HSDP groups, as {why}."
        if kind == "shard" or degrees[kind] > 1:
            continue
        if kind == "dp" and work.global_batch == 1:
            cause = "the batch allows no more"
        elif rules.against_shape(degrees | {kind: 2}, work, strategy):
            cause = "the model allows no more"
        elif kind in refused:
            cause = "it would not be exact on this model"
        elif kind == "ep":
            cause = f"it must divide both DP {layout.dp} and the {work.model.experts} experts"
        else:
            cause = "the cluster allows no more"
        by_cause.setdefault(cause, []).append(kind.upper())
    for cause, (*others, last) in by_cause.items():
        who = f"{', '.join(others)} and {last} drop" if others else f"{last} drops"
        yield f"{who} to 1, as {cause}."
    if strategy.pp_schedule not in ("auto", "1f1b") and layout.pp == 1:
        yield "There is no pipeline for the schedule to order."
