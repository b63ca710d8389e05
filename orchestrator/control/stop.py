"""The reasons to save and stop: SIGTERM, Ctrl-C and the time limit."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from orchestrator.config.job import seconds_to_stop


class Stop:
    def __init__(self, max_minutes: float | None) -> None:
        self.signal: int | None = None
        self.began = time.time()
        self._deadline = time.monotonic() + 60 * (max_minutes or float("inf"))

    @property
    def wanted(self) -> bool:
        return self.signal is not None or time.monotonic() >= self._deadline

    def cannot_wait_for(self, step_seconds: float) -> bool:
        """Ray kills a job soon after its SIGTERM. The save needs most of that time."""
        seconds = seconds_to_stop() if self.signal == signal.SIGTERM else None
        return seconds is not None and step_seconds > seconds / 3

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Inside, a signal asks for a stop. Only a second Ctrl-C interrupts."""

        def note(number: int, _frame: object) -> None:
            if self.signal == number == signal.SIGINT:
                raise KeyboardInterrupt
            self.signal = number

        on_main_thread = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, signal.SIGTERM) if on_main_thread else ()
        before = {number: signal.signal(number, note) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
