"""This module detects the requests to save and stop: signals, `stop` and `train.max_minutes`."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from orchestrator.config.ray_job import seconds_to_stop
from orchestrator.controller.inbox import Inbox


class StoppedAtStart(BaseException):
    """`stop` has ended a new run while it was still tokenising its data. This is not an error."""


class StopSignal:
    def __init__(self, max_minutes: float | None) -> None:
        self.signal: int | None = None
        self.inbox = Inbox()
        self.started_at = time.time()
        self._deadline = time.monotonic() + 60 * (max_minutes or float("inf"))

    @property
    def requested(self) -> bool:
        is_time_up = time.monotonic() >= self._deadline
        return self.signal is not None or self.inbox.is_stop_asked or is_time_up

    def raise_if_asked(self) -> None:
        """Long work before a new run's first plan calls this, so that `stop` need not wait."""
        if self.inbox.is_stop_asked:
            raise StoppedAtStart

    @property
    def seconds_until_kill(self) -> float | None:
        """Returns the time between SIGTERM and SIGKILL, if Ray is stopping this job."""
        return seconds_to_stop() if self.signal == signal.SIGTERM else None

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Turns signals into a request to stop. A second Ctrl-C raises `KeyboardInterrupt`."""

        def on_signal(number: int, _frame: object) -> None:
            if self.signal == number == signal.SIGINT:
                raise KeyboardInterrupt
            self.signal = number

        previous = {}
        if threading.current_thread() is threading.main_thread():  # signal() requires this.
            numbers = [signal.SIGINT, signal.SIGTERM]
            if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # `nohup` ignores it.
                numbers.append(signal.SIGHUP)
            previous = {number: signal.signal(number, on_signal) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)
