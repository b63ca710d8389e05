"""This module has nodes probe each other, to find which of them cannot reach which."""

import secrets
import time
from collections.abc import Collection
from typing import Any

import ray

from orchestrator.cluster.actors import finished, on_node, results_by
from orchestrator.common.link_endpoint import LinkEndpoint

ANSWER_SECONDS = 15
"""A probe goes on without a node whose endpoint takes longer than this to start or to answer."""


class LinkProber:
    """This class runs one probe at a time, with an actor on each node. It starts no thread.

    A probe costs the driver one call to each node, and each node one connection to every other.
    """

    def __init__(self) -> None:
        self._actor_class: Any = ray.remote(LinkEndpoint)
        self._secret = secrets.token_bytes(16)
        self._actors: dict[str, Any] = {}
        self._listening: dict[str, Any] = {}
        """This maps a node's id to the call that returns its endpoint's address."""
        self._probing: dict[str, Any] | None = None
        self._on_one_host: frozenset[str] = frozenset()
        self._deadline = 0.0

    def start(self, nodes: Collection[str]) -> None:
        """Starts a probe of these nodes, in place of any that has not ended."""
        alive = (node for node in ray.nodes() if node["Alive"] and node["NodeID"] in nodes)
        ips = {node["NodeID"]: node["NodeManagerAddress"] for node in alive}
        self._on_one_host = frozenset(ips if len(set(ips.values())) == 1 else ())
        wanted = ips.keys() - self._on_one_host  # Nodes on one host have no link between them.
        self._kill(self._actors.keys() - wanted)
        for node in wanted - self._actors.keys():
            actor = self._actors[node] = self._actor_class.options(**on_node(node)).remote(
                self._secret
            )
            self._listening[node] = actor.listen.remote(ips[node])
        self._probing, self._deadline = None, time.monotonic() + ANSWER_SECONDS

    def poll(self, wait_seconds: float = 0) -> dict[str, frozenset[str]] | None:
        """Returns None until the probe ends, and then the nodes that each node cannot reach.

        A node that has not answered the driver is not in the result, as its links are unknown.
        """
        if self._probing is None:
            if (addresses := self._results(self._listening, wait_seconds)) is None:
                return None
            # An argument this small travels in the call itself, so a cut link cannot delay it.
            self._probing = {n: self._actors[n].unreachable.remote(addresses) for n in addresses}
            self._deadline = time.monotonic() + ANSWER_SECONDS
        if (answers := self._results(self._probing, wait_seconds)) is None:
            return None
        answered = frozenset(answers)
        self._kill(self._actors.keys() - answered)
        unreachable = {node: (peers & answered) - {node} for node, peers in answers.items()}
        return unreachable | dict.fromkeys(self._on_one_host, frozenset())

    def release(self) -> None:
        """Kills the endpoints. Each would keep the autoscaler from removing its node."""
        self._kill(list(self._actors))

    def _results(self, calls: dict[str, Any], wait_seconds: float) -> dict[str, Any] | None:
        is_late = time.monotonic() > self._deadline
        is_done = len(finished(calls, wait_seconds)) == len(calls)
        return results_by(calls, 0) if is_done or is_late else None

    def _kill(self, nodes: Collection[str]) -> None:
        for node in nodes:
            ray.kill(self._actors.pop(node))
            del self._listening[node]


def are_connected(nodes: Collection[str]) -> bool:
    """Probes these nodes, and waits. Returns False if a link between two of them is cut."""
    (prober := LinkProber()).start(nodes)
    try:
        while (unreachable := prober.poll(ANSWER_SECONDS)) is None:
            pass
    finally:
        prober.release()
    return not any(unreachable.values())
