"""Measures a live cluster for the planner, on one or two nodes of each kind."""

from collections.abc import Sequence

from orchestrator.cluster.crew import Crew
from orchestrator.cluster.team import Team
from orchestrator.planner.hardware import Node, as_measured
from strategies import Layout

SECONDS = 120
VIRTUAL_RANKS_ON_A_NODE = 2


class Survey:
    def __init__(self, crew: Crew | None = None, *, even_loopback: bool = True) -> None:
        """The workers of the first survey stay in `crew`. Later ones may be on another thread."""
        self._crew, self._even_loopback = crew, even_loopback
        self._found: dict[str, dict[str, float]] = {}
        self._paired: set[str] = set()
        """The kinds of GPU whose probe had a second node, and so crossed the network."""

    def measured(self, nodes: Sequence[Node]) -> list[Node]:
        """Returns the nodes with their measured speeds. Only free GPUs take part in a probe.

        A kind whose first node came alone is probed again once a second node is free, for the
        network. A kind that cannot be measured keeps the figures that it has.
        """
        crew, self._crew = self._crew, None
        on_one_host = len({node.host for node in nodes}) == 1
        if not self._even_loopback and on_one_host and nodes[0].virtual:
            return list(nodes)
        free = sorted((node for node in nodes if node.gpus), key=lambda node: -node.gpus)
        for node in free:
            if node.gpu in self._paired or (node.gpu in self._found and len(free) == 1):
                continue
            others = (other for other in free if other is not node)
            partner = sorted(others, key=lambda other: other.gpu != node.gpu)[:1]
            with Crew() as own:
                found = _measure(crew or own, [node, *partner])
            # The earlier figures stay, as a smaller partner limits how many GPUs take part.
            self._found[node.gpu] = found | self._found.get(node.gpu, {})
            if partner:
                self._paired.add(node.gpu)
        return [as_measured(node, self._found.get(node.gpu, {})) for node in nodes]


def _measure(crew: Crew, nodes: list[Node]) -> dict[str, float]:
    from orchestrator.engine.probe import measure_node

    each = min(node.gpus for node in nodes)
    each = min(each, VIRTUAL_RANKS_ON_A_NODE) if nodes[0].virtual else each
    seats = [node for node in nodes for _ in range(each)]
    if crew.staff(seats):
        return {}
    team = Team(crew, Layout(dp=len(nodes), tp=each, stages=(1,)), seats, SECONDS)
    return team.call(measure_node, seconds=SECONDS).result or {}
