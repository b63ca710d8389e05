"""When nothing fits: how near it came, and what would make it fit."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import ceil, inf

from orchestrator.config.schema import StrategyConfig
from orchestrator.config.words import in_bytes
from orchestrator.planner import rules
from orchestrator.planner.estimate import Estimate
from orchestrator.planner.hardware import Node
from orchestrator.planner.memory import whole_state
from orchestrator.planner.search import Search
from orchestrator.planner.shape import Workload

MOST_GPUS = 2**14
SHORTEST_SEQUENCE = 16


def is_pp_alone_in_vain(work: Workload, nodes: Sequence[Node], strategy: StrategyConfig) -> bool:
    """A pipeline cuts between layers. If offload made one fit, the pipeline would be no help."""
    _, layer = whole_state(work.model, work.number(virtual=nodes[0].virtual))
    alone = strategy.uses == ("pp",) and strategy.offload == "auto"
    split = any((rules.pin(strategy, kind) or 1) > 1 for kind in ("dp", "tp", "cp"))
    return alone and not split and layer > max(node.gpu_memory for node in nodes)


def no_room_for_ranks(least: rules.Degrees, nodes: Sequence[Node]) -> str:
    return f"The pins need {rules.gpus(least)} GPUs, and {len(nodes)} nodes cannot hold them."


def nothing_fits(search: Search, miss: Estimate) -> tuple[str, int | None]:
    """The message, and how many GPUs would do."""
    floor, peak = miss.pool.floor, miss.memory["peak"]
    if peak > floor.gpu_memory:
        over = f"{in_bytes(peak)} of a GPU that has room for {in_bytes(floor.gpu_memory)}"
    elif miss.host_memory > floor.host_memory:
        over = f"{in_bytes(miss.host_memory)} of a host that has {in_bytes(floor.host_memory)}"
    else:
        over = f"{in_bytes(miss.disk)} of a disk that has {in_bytes(miss.work.disk)} free"
    lines = [f"Nothing fits. The nearest miss is {miss.layout}: it takes {over}."]

    _, layer = whole_state(miss.work.model, miss.work.number(virtual=floor.virtual))
    if layer > floor.gpu_memory and search.strategy.uses == ("pp",):
        lines.append(
            f"The largest layer does not fit one GPU: its state alone is {in_bytes(layer)}. "
            "A pipeline only cuts between layers, so PP alone cannot help. TP or ZeRO with "
            "offload may."
        )
    gpus, more = _more_gpus(search, miss)
    remedies = [*_other_strategy(search), *more, *_shorter(search, miss)]
    lines.append(
        "It would fit with " + ", or with ".join(remedies) + "."
        if remedies
        else "More such nodes would not do, nor would shorter sequences. It needs larger GPUs, or "
        "more of them in a node."
    )
    return "\n".join(lines), gpus


def _fits(search: Search) -> bool:
    miss = search.nearest_miss()
    return bool(miss and miss.fits)


def _other_strategy(search: Search) -> Iterator[str]:
    """The least change that does it."""
    strategy = search.strategy
    others = {
        f"strategy.{name}=auto": {name: "auto"} for name in ("micro_batch", "recompute", "zero")
    }
    others["strategy=auto and no pins"] = vars(StrategyConfig())
    for text, change in others.items():
        freed = replace(strategy, **change)  # type: ignore[arg-type]
        if freed != strategy and _fits(replace(search, strategy=freed)):
            yield text
            return


def _more_gpus(search: Search, miss: Estimate) -> tuple[int | None, list[str]]:
    size = miss.pool.floor.gpus
    for batch in dict.fromkeys([search.work.global_batch, MOST_GPUS]):
        larger = replace(search, work=replace(search.work, global_batch=batch))
        fewest = min(larger.fewest_gpus(miss.pool, kind, MOST_GPUS) for kind in search.offloads)
        if fewest < inf:
            nodes = ceil(fewest / size)
            rows = "" if batch == search.work.global_batch else " and a larger train.global_batch"
            text = f"{nodes * size:,} such GPUs ({nodes:,} nodes of {size}){rows}"
            return None if rows else nodes * size, [text]
    return None, []


def _shorter(search: Search, miss: Estimate) -> Iterator[str]:
    length = 2 ** ((miss.work.seq_len - 1).bit_length() - 1)
    while length >= SHORTEST_SEQUENCE:
        if _fits(replace(search, work=replace(search.work, seq_len=length))):
            yield f"data.seq_len={length}"
            return
        length //= 2
