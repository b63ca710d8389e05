"""This module is the controller's source of time. Tests replace it with a fake clock."""

import time


class Clock:
    def __init__(self) -> None:
        self._offset = time.time() - time.monotonic()  # Unix time is comparable across processes.

    def now(self) -> float:
        """Returns Unix time in seconds. It does not jump if the system clock is adjusted."""
        return self._offset + time.monotonic()

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)
