"""This module measures a live cluster for the planner, on one or two nodes of each kind."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from orchestrator.cluster.nodes.links import are_connected
from orchestrator.cluster.worker_group import WorkerGroup
from orchestrator.cluster.worker_pool import WorkerPool
from orchestrator.planner.hardware import Node, apply_profile
from strategies import Layout

TIMEOUT_SECONDS = 120
VIRTUAL_RANKS_ON_A_NODE = 2
Measurements = tuple[dict[str, dict[str, float]], set[str]]


class HardwareProfiler:
    """This class measures the speeds of each kind of GPU and of its links, and caches them.

    The first `profile` starts its workers in `pool`, where they stay warm for the run. Later calls
    may come from another thread, so they use a temporary pool. With `even_loopback=False`, virtual
    GPUs that are all on one host are not measured.
    """

    def __init__(self, pool: WorkerPool | None = None, *, even_loopback: bool = True) -> None:
        self._pool, self._even_loopback = pool, even_loopback
        self._speeds: dict[str, dict[str, float]] = {}
        self._paired: set[str] = set()
        """These kinds of GPU were probed together with a second node, so their network is known."""

    @property
    def measurements(self) -> Measurements:
        """Returns a copy of what is known. A driver that adopts the run sets it again."""
        return dict(self._speeds), set(self._paired)

    @measurements.setter
    def measurements(self, known: Measurements) -> None:
        self._pool = None  # Its workers are training, so they cannot run a probe.
        self._speeds, self._paired = known

    def profile(self, nodes: Sequence[Node]) -> list[Node]:
        """Returns the nodes with their speeds set, as far as their free GPUs can be measured."""
        pool, self._pool = self._pool, None
        if self._is_skipped(nodes):
            return list(nodes)
        self._probe([node for node in nodes if node.gpus], pool)
        return [apply_profile(node, self._speeds.get(node.gpu, {})) for node in nodes]

    def measure_network(self, pool: WorkerPool, ranks: Sequence[Node]) -> bool:
        """Measures the network with a run's own workers, and returns whether a probe ran.

        A run that grows node by node never leaves two nodes free for `profile`. Call this between
        two generations, with the node of each rank, while their workers are warm and idle. The
        probe can lose workers, so the run has to choose its plan again afterwards.
        """
        counts = Counter(node.id for node in ranks)
        nodes = list({node.id: replace(node, gpus=counts[node.id]) for node in ranks}.values())
        is_due = len(nodes) > 1 and any(node.gpu not in self._paired for node in nodes)
        if not is_due or self._is_skipped(nodes):
            return False
        self._probe(nodes, pool)
        return True

    def _is_skipped(self, nodes: Sequence[Node]) -> bool:
        on_one_host = len({node.host for node in nodes}) == 1
        return not self._even_loopback and on_one_host and nodes[0].virtual

    def _probe(self, nodes: Sequence[Node], pool: WorkerPool | None) -> None:
        """Probes each GPU type's largest node. A type is probed again once there are two nodes."""
        nodes = sorted(nodes, key=lambda node: -node.gpus)
        for node in nodes:
            if node.gpu in self._paired or (node.gpu in self._speeds and len(nodes) == 1):
                continue
            others = (other for other in nodes if other is not node)
            partner = sorted(others, key=lambda other: other.gpu != node.gpu)[:1]
            with WorkerPool() as temporary:
                found = _measure(pool or temporary, [node, *partner])
            # Earlier speeds win, because a smaller partner node lets fewer GPUs take part.
            self._speeds[node.gpu] = found | self._speeds.get(node.gpu, {})
            if partner:
                self._paired.add(node.gpu)


def _measure(pool: WorkerPool, nodes: list[Node]) -> dict[str, float]:
    """Returns the speeds of the first node, or nothing if the probe fails."""
    from orchestrator.engine.probe import measure_node

    per_node = min(node.gpus for node in nodes)
    if nodes[0].virtual:
        per_node = min(per_node, VIRTUAL_RANKS_ON_A_NODE)
    ranks = [node for node in nodes for _ in range(per_node)]
    pool.start_workers(ranks)
    if len(nodes) > 1 and not are_connected([node.id for node in nodes]):
        return _measure(pool, nodes[:1])
    if pool.ensure_ready(ranks):
        return {}
    layout = Layout(dp=len(nodes), tp=per_node, stages=(1,))
    group = WorkerGroup(pool, layout, ranks, TIMEOUT_SECONDS)
    return group.call(measure_node, seconds=TIMEOUT_SECONDS).result or {}
