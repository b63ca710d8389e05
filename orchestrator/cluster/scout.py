"""Taking inventory on a thread of its own, as a new node may be slow to answer."""

import threading
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any, Self

import ray

from orchestrator.cluster import ray_internals
from orchestrator.cluster.actors import finished, on_node, results_by
from orchestrator.cluster.inventory import Inventory

SECONDS = 1.0


@ray.remote(max_retries=0)
def _ping() -> None:
    return


class Scout:
    def __init__(self, inventory: Inventory, held: Callable[[], Mapping[str, int]]) -> None:
        self._inventory, self._held = inventory, held
        self.stock = inventory.take(held())
        """A second or so old, unless a new node is being measured."""
        self._draining: set[str] = set()
        self._asked_at = -SECONDS
        self._pings: dict[str, Any] = {}
        self._done, self._refreshing = threading.Event(), threading.Lock()
        self._thread = threading.Thread(target=self._look, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()  # a call to Ray after its shutdown would start a cluster

    @property
    def draining(self) -> set[str]:
        """The nodes that have notice to go. That cannot wait for a slow inventory.

        Ray forgets one once it has gone, which may be before the stock does. So none is dropped.
        """
        if time.monotonic() - self._asked_at > SECONDS / 2:
            self._draining |= ray_internals.draining_nodes()
            self._asked_at = time.monotonic()
        return self._draining

    def listen_for(self, nodes: Iterable[str]) -> None:
        """They have gone silent, and may only be frozen or cut off."""
        self._pings |= {node: _ping.options(**on_node(node)).remote() for node in nodes}

    def heard_from(self) -> list[str]:
        """Those of them that have answered since the last time."""
        done = {node: self._pings.pop(node) for node in finished(self._pings)}
        return list(results_by(done, 0))

    def refresh(self) -> None:
        """Takes the inventory now. A run that goes well can do with the last one if that fails."""
        with self._refreshing, suppress(Exception):
            self.stock = self._inventory.look(self._held())

    def _look(self) -> None:
        while not self._done.wait(SECONDS):
            self.refresh()
