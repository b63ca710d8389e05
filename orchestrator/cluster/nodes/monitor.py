"""The node monitor refreshes the list of nodes on a thread, because a new node may be slow."""

import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Self

import ray

from orchestrator.cluster import ray_internals
from orchestrator.cluster.actors import on_node
from orchestrator.cluster.heartbeats import Heartbeats
from orchestrator.cluster.nodes.discovery import NodeDiscovery
from orchestrator.cluster.nodes.links import LinkProber
from orchestrator.cluster.nodes.synced_dir import SyncedDir

REFRESH_SECONDS, DRAIN_REFRESH_SECONDS = 1.0, 0.5


@ray.remote(max_retries=0)
def _ping() -> None:
    return


class NodeMonitor:
    """This class keeps `resources` up to date. `reserved()` counts this run's GPUs on each node."""

    def __init__(
        self,
        discovery: NodeDiscovery,
        reserved: Callable[[], Mapping[str, int]],
        *,
        is_start: bool = True,
    ) -> None:
        self._discovery, self._reserved = discovery, reserved
        self.resources = (discovery.validate if is_start else discovery.refresh)(reserved())
        """This is about a second old, or older while a new node is being measured."""
        self._draining: set[str] = set()
        self._draining_read_at = -REFRESH_SECONDS
        self._pings: Heartbeats[str] = Heartbeats()
        self.links = LinkProber()
        self._done, self._refreshing = threading.Event(), threading.Lock()
        self._thread = threading.Thread(target=self._refresh_until_done, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()  # A call to Ray after its shutdown would start a new cluster.
        self.links.release()

    @property
    def draining(self) -> set[str]:
        """Returns the ids of the nodes that have had a preemption notice."""
        # This asks Ray directly, because a notice cannot wait for a slow refresh. No id is ever
        # removed: Ray forgets a drained node once it is gone, and `resources` may still list it.
        if time.monotonic() - self._draining_read_at > DRAIN_REFRESH_SECONDS:
            self._draining |= ray_internals.draining_nodes()
            self._draining_read_at = time.monotonic()
        return self._draining

    def ping(self, nodes: Iterable[str]) -> None:
        """Sends a heartbeat with no timeout to silent nodes, which may only be frozen for now."""
        self._pings.track({node: _ping.options(**on_node(node)).remote() for node in nodes})

    def recovered_nodes(self) -> list[str]:
        """Returns the nodes that have answered their `ping` since the last call."""
        return list(self._pings.poll())

    def refresh(self) -> None:
        """Updates `resources` now. On an error the old value stays, so a healthy run goes on."""
        with self._refreshing, suppress(Exception):
            self.resources = self._discovery.refresh(self._reserved())

    def sync_again(self, synced_dirs: Sequence[SyncedDir], stale: Sequence[SyncedDir]) -> None:
        """Replaces the nodes' copies of the `stale` folders, and returns once they have them."""
        with self._refreshing:
            self._discovery.sync_again(synced_dirs, stale)
        self.refresh()

    def _refresh_until_done(self) -> None:
        while not self._done.wait(REFRESH_SECONDS):
            self.refresh()
