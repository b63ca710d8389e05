"""Which node each rank runs on. A TP group never leaves a node."""

from collections.abc import Sequence

from orchestrator.planner.shape import Node
from strategies import Layout


def capacity(nodes: Sequence[Node], tp: int) -> int:
    """How many ranks the nodes can take in whole TP groups."""
    return sum(node.gpus // tp * tp for node in nodes)


def place(layout: Layout, nodes: Sequence[Node]) -> tuple[Node, ...]:
    """Fills the largest nodes first, so that the run spans as few as it can."""
    largest_first = sorted(nodes, key=lambda node: -node.gpus)
    slots = [node for node in largest_first for _ in range(capacity([node], layout.tp))]
    return tuple(slots[: layout.gpus])
