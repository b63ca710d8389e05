"""Measuring a live cluster: one or two nodes of each kind, once."""

from collections.abc import Sequence

from orchestrator.cluster.team import NotPlaced, Team, TeamFailed
from orchestrator.planner.hardware import Node, as_measured
from strategies import Layout

SECONDS = 180
VIRTUAL_RANKS_ON_A_NODE = 2


class Survey:
    def __init__(self, *, even_loopback: bool = True) -> None:
        self._even_loopback = even_loopback
        self._found: dict[str, dict[str, float]] = {}

    def measured(self, nodes: Sequence[Node]) -> list[Node]:
        """A kind that cannot be measured keeps the figures that it came with."""
        on_one_host = len({node.host for node in nodes}) == 1
        if not self._even_loopback and on_one_host and nodes[0].virtual:
            return list(nodes)
        for node in sorted(nodes, key=lambda node: -node.gpus):
            if node.gpu not in self._found:
                others = (other for other in nodes if other is not node)
                alike = sorted(others, key=lambda other: (other.gpu != node.gpu, -other.gpus))
                self._found[node.gpu] = _measure([node, *alike[:1]])
        return [as_measured(node, self._found[node.gpu]) for node in nodes]


def _measure(nodes: list[Node]) -> dict[str, float]:
    from orchestrator.engine.probe import measure_node

    each = min(node.gpus for node in nodes)
    each = min(each, VIRTUAL_RANKS_ON_A_NODE) if nodes[0].virtual else each
    layout = Layout(dp=len(nodes), tp=each, stages=(1,))
    try:
        with Team(layout, [node for node in nodes for _ in range(each)]) as team:
            found: dict[str, float] = team.call(measure_node, timeout=SECONDS)
    except (NotPlaced, TeamFailed):
        found = {}
    return found
