"""Rank 0 keeps its reports here until a driver has stored them, so a dead driver loses none."""

import threading
from collections import deque
from itertools import islice

from orchestrator.protocol.guards import ChecksPassed
from orchestrator.protocol.reports import Report


class ReportLog:
    """This class holds the reports of one generation, which are numbered from 1.

    Any thread may call its methods. Reading removes nothing, so a report can be read again.
    """

    def __init__(self) -> None:
        self.acknowledged = 0
        """A driver has stored this many reports, and the log no longer has them."""
        self._reports: deque[Report] = deque()
        self._last_check: list[Report] = []  # This has the last `ChecksPassed` that was dropped.
        self._changed = threading.Condition()

    def append(self, report: Report) -> None:
        with self._changed:
            self._reports.append(report)
            self._changed.notify_all()

    def acknowledge(self, number: int) -> None:
        """Drops the reports up to and including this one."""
        with self._changed:
            while self.acknowledged < number and self._reports:
                if isinstance(report := self._reports.popleft(), ChecksPassed):
                    self._last_check = [report]
                self.acknowledged += 1

    def after(self, number: int, wait_seconds: float = 0) -> list[Report]:
        """Returns the reports after this one, and waits up to `wait_seconds` if there are none."""
        with self._changed:
            self._changed.wait_for(
                lambda: self.acknowledged + len(self._reports) > number, wait_seconds
            )
            return list(islice(self._reports, max(number - self.acknowledged, 0), None))

    def for_seal(self) -> list[Report]:
        """Returns all reports that the run's folder may lack.

        These begin with the last audit that was acknowledged, as only a checkpoint records one.
        """
        with self._changed:
            return [*self._last_check, *self._reports]
