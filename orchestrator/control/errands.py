"""The driver's work on an object store: in order, on a thread, and tried again through an outage.

So the store can be down while the run trains, and even while it recovers from memory.
"""

import queue
import threading
import time
from collections.abc import Callable

from orchestrator.config.places import patiently


class Errands:
    def __init__(
        self, *, remote: bool, patience: float | None, tell: Callable[[str], None]
    ) -> None:
        """Unless `remote`, each is done at once. `tell` hears when an outage begins and ends."""
        self._remote, self._patience, self._tell = remote, patience, tell
        self._queue: queue.Queue[Callable[[], object]] = queue.Queue()
        self._error: Exception | None = None
        self._is_down = False
        if remote:
            threading.Thread(target=self._run, daemon=True).start()

    @property
    def is_idle(self) -> bool:
        return not self._queue.unfinished_tasks

    @property
    def has_failed(self) -> bool:
        return bool(self._error)

    def add(self, errand: Callable[[], object]) -> None:
        self.check()
        if self._remote:
            self._queue.put(errand)
        else:
            errand()

    def finish(self, *, through_an_outage: bool = True) -> None:
        while not self.is_idle and (through_an_outage or not self._is_down):
            time.sleep(0.02)
        self.check()

    def check(self) -> None:
        if self._error:
            raise self._error

    def _run(self) -> None:
        while True:
            errand = self._queue.get()
            try:
                if not self._error:
                    patiently(errand, self._patience, tell=self._note)
                    self._note(None)
            except Exception as error:
                self._error = error
            self._queue.task_done()

    def _note(self, error: Exception | None) -> None:
        if bool(error) != self._is_down:
            self._is_down = bool(error)
            trouble = f"It cannot be used ({error}). Training goes on, and it is tried again."
            self._tell(trouble if error else "It answers again.")
