"""This module runs the driver's S3 operations in order on a thread, and retries in an outage.

S3 can therefore be down while the run trains, and even while it recovers from memory.
"""

import queue
import threading
import time
from collections.abc import Callable

from orchestrator.common.storage import RetryPolicy


class UploadQueue:
    def __init__(self, retry: RetryPolicy, notify: Callable[[str], None]) -> None:
        """Tasks on local storage run at once. `notify` is called when an outage begins and ends."""
        self._retry, self._notify = retry, notify
        self._queue: queue.Queue[Callable[[], object]] = queue.Queue()
        self.error: Exception | None = None  # Once a task has failed for good, no later task runs.
        self._is_down = False
        if retry.is_remote:
            threading.Thread(target=self._run, daemon=True).start()

    @property
    def is_idle(self) -> bool:
        return not self._queue.unfinished_tasks

    def add(self, task: Callable[[], object]) -> None:
        self.check()
        if self._retry.is_remote:
            self._queue.put(task)
        else:
            task()

    def finish(self, *, wait_out_outage: bool = True) -> None:
        """Waits for all tasks. Without `wait_out_outage`, it returns as soon as S3 is down."""
        while not self.is_idle and (wait_out_outage or not self._is_down):
            time.sleep(0.02)
        self.check()

    def check(self) -> None:
        if self.error:
            raise self.error

    def _run(self) -> None:
        while True:
            task = self._queue.get()
            try:
                if not self.error:
                    self._retry.call(task, on_error=self._track_outage)
                    self._track_outage(None)
            except Exception as error:
                self.error = error
            self._queue.task_done()

    def _track_outage(self, error: Exception | None) -> None:
        if bool(error) != self._is_down:
            self._is_down = bool(error)
            message = f"S3 cannot be used ({error}). Training continues while the driver retries."
            self._notify(message if error else "S3 works again.")
