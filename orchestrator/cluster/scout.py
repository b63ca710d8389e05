"""Taking inventory on a thread of its own, as a new node may be slow to answer."""

import threading
from collections.abc import Callable, Mapping
from typing import Self

from orchestrator.cluster.inventory import Inventory, Stock

SECONDS = 1.0


class Scout:
    def __init__(self, inventory: Inventory, held: Callable[[], Mapping[str, int]]) -> None:
        self._inventory, self._held = inventory, held
        self._latest: Stock | Exception = inventory.take(held())
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._look, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()  # a call to Ray after its shutdown would start a cluster

    @property
    def stock(self) -> Stock:
        """At most a second or so old."""
        if isinstance(self._latest, Exception):
            raise self._latest
        return self._latest

    def _look(self) -> None:
        while not self._done.wait(SECONDS):
            try:
                self._latest = self._inventory.look(self._held())
            except Exception as error:
                self._latest = error
                return
