"""Measures a live cluster for the planner, on one or two nodes of each kind."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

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

        A kind whose first node came alone is probed again once two nodes are free, for the
        network. A kind that cannot be measured keeps the figures that it has.
        """
        crew, self._crew = self._crew, None
        if self._is_skipped(nodes):
            return list(nodes)
        self._probe([node for node in nodes if node.gpus], crew)
        return [as_measured(node, self._found.get(node.gpu, {})) for node in nodes]

    def measure_network(self, crew: Crew, ranks: Sequence[Node]) -> bool:
        """Measures the network with a run's own workers, and returns whether it had to.

        A run that grows node by node never leaves two nodes free for `measured`. Call this between
        two generations, with the node of each rank, while their workers are warm and idle. The
        probe can cost workers, so the run has to choose its plan again afterwards.
        """
        counts = Counter(node.id for node in ranks)
        nodes = list({node.id: replace(node, gpus=counts[node.id]) for node in ranks}.values())
        is_due = len(nodes) > 1 and any(node.gpu not in self._paired for node in nodes)
        if not is_due or self._is_skipped(nodes):
            return False
        self._probe(nodes, crew)
        return True

    def _is_skipped(self, nodes: Sequence[Node]) -> bool:
        on_one_host = len({node.host for node in nodes}) == 1
        return not self._even_loopback and on_one_host and nodes[0].virtual

    def _probe(self, nodes: Sequence[Node], crew: Crew | None) -> None:
        """Probes the largest node of each kind that lacks figures, with a partner if possible."""
        nodes = sorted(nodes, key=lambda node: -node.gpus)
        for node in nodes:
            if node.gpu in self._paired or (node.gpu in self._found and len(nodes) == 1):
                continue
            others = (other for other in nodes if other is not node)
            partner = sorted(others, key=lambda other: other.gpu != node.gpu)[:1]
            with Crew() as own:
                found = _measure(crew or own, [node, *partner])
            # The earlier figures stay, as a smaller partner limits how many GPUs take part.
            self._found[node.gpu] = found | self._found.get(node.gpu, {})
            if partner:
                self._paired.add(node.gpu)


def _measure(crew: Crew, nodes: list[Node]) -> dict[str, float]:
    from orchestrator.engine.probe import measure_node

    each = min(node.gpus for node in nodes)
    each = min(each, VIRTUAL_RANKS_ON_A_NODE) if nodes[0].virtual else each
    seats = [node for node in nodes for _ in range(each)]
    if crew.staff(seats):
        return {}
    team = Team(crew, Layout(dp=len(nodes), tp=each, stages=(1,)), seats, SECONDS)
    return team.call(measure_node, seconds=SECONDS).result or {}
