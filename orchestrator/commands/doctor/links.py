"""This module checks the bandwidth inside each node and between nodes."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from math import inf

from orchestrator.cluster.diagnostic_pool import Call, DiagnosticPool, reason_for
from orchestrator.commands.doctor.diagnosis import Check, location_of
from orchestrator.commands.doctor.infiniband import RdmaState, read_rdma_state, why_unused
from orchestrator.commands.doctor.outliers import find_slow
from orchestrator.common.format import pluralize
from orchestrator.config.schema import ClusterConfig
from orchestrator.engine.probe import measure_link
from orchestrator.planner.hardware import Node

HANG_TIMEOUTS = 3
MIN_SHARE_OF_PEERS, MIN_SHARE_OF_VIRTUAL_PEERS = 0.6, 0.15
MIN_SHARE_OF_NETWORK = 0.25
MIN_SHARE_OF_PCIE = 0.05
"""GPUs without NVLink share switches, and may have to send through the host's memory."""
INSIDE_REMEDY = (
    "Check `nvidia-smi nvlink -s` and `nvidia-smi topo -m`, that the fabric manager runs, and that "
    "NCCL_P2P_DISABLE is not set. If these GPUs have no NVLink, set cluster.nvlink=false."
)
NETWORK_REMEDY = "Check its cables, its adapters' rates and its switch port, or leave it out."
FAILURE_REMEDY = (
    "Check that the nodes reach each other on all ports, that /dev/shm is not tiny, and that "
    "NCCL_SOCKET_IFNAME, if it is set, names the right interface. NCCL_DEBUG=INFO shows more."
)


@dataclass(frozen=True)
class Link:
    """A link joins the GPUs of one node, or `gpus` GPUs on each of two nodes."""

    nodes: tuple[Node, ...]
    gpus: int

    @property
    def is_network(self) -> bool:
        return len(self.nodes) > 1

    @property
    def crosses_hosts(self) -> bool:
        return len({node.host for node in self.nodes}) > 1

    def __str__(self) -> str:
        where = "between" if self.is_network else "inside"
        return f"The link {where} {' and '.join(map(str, self.nodes))}"

    def format_speed(self, speed: float) -> str:
        """Formats one GPU's bytes per second. For a network, it gives the whole node's speed."""
        if self.is_network:
            return f"{speed * self.gpus * 8 / 1e9:,.4g} Gbit/s"
        return f"{speed / 1e9:,.3g} GB/s"


Speeds = Mapping[Link, float]


def links_among(gpus: Mapping[Node, int]) -> list[Link]:
    """Returns each node's inner link, and a ring of pairs, so that each node has two partners."""
    ring = sorted(gpus, key=lambda node: (node.gpu, gpus[node]))
    pairs = list(zip(ring, [*ring[1:], *ring[:1]], strict=True))
    if len(ring) <= 2:  # Closing the ring would repeat a pair, or pair a node with itself.
        pairs = pairs[:-1]
    inner = [Link((node,), count) for node, count in gpus.items() if count > 1]
    return inner + [Link(pair, min(gpus[node] for node in pair)) for pair in pairs]


def check_links(pool: DiagnosticPool, config: ClusterConfig) -> Check:
    workers = pool.by_node()
    links = links_among({node: len(workers[node]) for node in workers})
    if not links:
        return Check("links", "There is only one GPU.", skipped=True)
    check = Check("links")
    calls = {
        link: Call(
            [worker for node in link.nodes for worker in workers[node][: link.gpus]],
            measure_link,
            ("replicate" if link.is_network else "tp",),
            tp=link.gpus,
        )
        for link in links
    }

    def measure() -> dict[Link, float]:
        speeds = {}
        for link, result in pool.run(calls, hang_timeouts=HANG_TIMEOUTS).items():
            if result.failure:
                message = f"{link} could not be measured. {reason_for(result.failure)}"
                check.report(message, FAILURE_REMEDY, None if link.is_network else link.nodes[0])
                del calls[link]
            else:
                speeds[link] = result.result
        return speeds

    def rdma_states() -> dict[Node, RdmaState]:
        nodes = {n for link in links if link.crosses_hosts for n in link.nodes if not n.virtual}
        reads = {n: Call(workers[n][:1], read_rdma_state) for n in workers if n in nodes}
        return {node: result.result for node, result in pool.run(reads).items() if result.result}

    before = rdma_states()
    speeds, slower_than = find_slow(measure, _kind, _min_share)
    slow = judge_links(check, speeds, slower_than, config)
    judge_adapters(check, speeds, slow, before, rdma_states())

    for link in links:
        speed, usual = speeds.get(link), _usual_speed(link, config)
        row = location_of(link.nodes[0]) | {
            "peer": link.nodes[1].id if link.is_network else None,
            "gpus": link.gpus,
            "gb_s": speed and speed / 1e9,
            "share_of_catalogue": speed and usual and speed / usual,
            "node_gbps": speed * link.gpus * 8 / 1e9 if speed and link.is_network else None,
            "result": "failed" if not speed else "slow" if link in slow else "ok",
        }
        check.measurements.append(row)
    passed = sum(row["result"] == "ok" for row in check.measurements)
    check.summary = f"{passed} of {pluralize(len(links), 'link')} passed for all-reduce speed."
    return check


def judge_links(
    check: Check, speeds: Speeds, slower_than: Speeds, config: ClusterConfig
) -> set[Link]:
    """Reports and returns the links that are far slower than their peers or their peak."""
    explained: set[Link] = set()
    for node in dict.fromkeys(node for link in slower_than for node in link.nodes):
        node_links = [link for link in speeds if link.is_network and node in link.nodes]
        if len(node_links) > 1 and all(link in slower_than for link in node_links):
            best = max(node_links, key=speeds.__getitem__)
            message = f"The network of {node} is slow: {_compared(best, speeds, slower_than)}."
            check.report(message, NETWORK_REMEDY, node)
            explained.update(node_links)
    for link in (link for link in slower_than if link not in explained):
        message = f"{link} is slow: {_compared(link, speeds, slower_than)}."
        if link.is_network:
            check.report(message, "Check the switches between them, and both nodes' adapters.")
        else:
            remedy = "Look for other work on it." if link.nodes[0].virtual else INSIDE_REMEDY
            check.report(message, remedy, link.nodes[0])

    below = [k for k, v in speeds.items() if k not in slower_than and v < _min_speed(k, config)]
    for link in (link for link in below if not link.is_network):
        node, usual = link.nodes[0], link.format_speed(_usual_speed(link, config) or 0)
        message = f"{link} is slow: it reaches {link.format_speed(speeds[link])} of {usual}."
        check.report(message, INSIDE_REMEDY, node)
    if networks := [link for link in below if link.is_network]:
        _report_slow_network(check, networks, speeds, config)
    return {*slower_than, *below}


def _report_slow_network(
    check: Check, links: Sequence[Link], speeds: Speeds, config: ClusterConfig
) -> None:
    best = max(links, key=speeds.__getitem__)
    source = "cluster.network_gbps says" if config.network_gbps else "such nodes usually have"
    usual = best.format_speed(_usual_speed(best, config) or 0)
    check.report(
        f"The network is slow: it reaches {best.format_speed(speeds[best])} at best on "
        f"{pluralize(len(links), 'link')}, and {source} {usual}. "
        "InfiniBand, RoCE or EFA may be missing.",
        "Use nodes that have it, and give their containers its devices and libraries. If the "
        "network is meant to be this slow, set cluster.network_gbps to its speed.",
    )


def judge_adapters(
    check: Check,
    speeds: Speeds,
    slow: set[Link],
    before: Mapping[Node, RdmaState],
    after: Mapping[Node, RdmaState],
) -> None:
    """Reports the nodes whose RDMA adapters NCCL does not use."""
    for node, state in before.items():
        node_links = [link for link in speeds if link.crosses_hosts and node in link.nodes]
        if not (unused := why_unused(state, after.get(node) if node_links else None)):
            continue
        is_infiniband = any(port.is_infiniband for port in state.ports)
        adapters = ", ".join(dict.fromkeys(port.adapter for port in state.ports))
        kind = "InfiniBand" if is_infiniband else "RDMA"
        message = f"NCCL does not use the {kind} adapters of {node} ({adapters}): {unused[0]}."
        # Many Ethernet cards have RDMA that nobody has set up. That matters only on a slow network.
        is_slow = not slow.isdisjoint(node_links)
        check.report(message, unused[1], node, is_problem=is_infiniband or is_slow)


def _compared(link: Link, speeds: Speeds, peers: Speeds) -> str:
    speed, usual = link.format_speed(speeds[link]), link.format_speed(peers[link])
    return f"it reaches {speed}, and its peers {usual}"


def _kind(link: Link) -> Hashable:
    return tuple(sorted(node.gpu for node in link.nodes)), link.gpus, link.crosses_hosts


def _min_share(link: Link) -> float:
    return MIN_SHARE_OF_VIRTUAL_PEERS if link.nodes[0].virtual else MIN_SHARE_OF_PEERS


def _usual_speed(link: Link, config: ClusterConfig) -> float | None:
    """Returns one GPU's peak bytes per second, if the catalogue or the user gives one."""
    in_catalogue = all(node.known and not node.virtual for node in link.nodes)
    if link.is_network:
        is_known = config.network_gbps or (in_catalogue and link.crosses_hosts)
        return min(node.speeds.network for node in link.nodes) if is_known else None
    speeds = link.nodes[0].speeds
    return (speeds.nvlink if speeds.nvlink_gpus == inf else speeds.pcie) if in_catalogue else None


def _min_speed(link: Link, config: ClusterConfig) -> float:
    if not (usual := _usual_speed(link, config)):
        return 0
    if link.is_network:
        return MIN_SHARE_OF_NETWORK * usual
    speeds = link.nodes[0].speeds
    # An all-reduce that is slower than PCIe's peak has not used NVLink.
    return speeds.pcie if speeds.nvlink_gpus == inf else MIN_SHARE_OF_PCIE * usual
