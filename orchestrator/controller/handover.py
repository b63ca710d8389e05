"""This module keeps a record of the controller, from which the next driver can continue the run.

A step is always in at least one of three places: rank 0's unacknowledged reports, the record, or
the stored metrics.jsonl. The next driver reads all three, and logs each step once.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from math import inf
from typing import TYPE_CHECKING, Any

from orchestrator.controller.clock import Clock
from orchestrator.controller.event_log import EventLog
from orchestrator.controller.from_folder import events_of_last_generation
from orchestrator.controller.records import Adoption, ControllerRecord, Generation
from orchestrator.controller.state import ControllerState
from orchestrator.protocol.reports import CheckpointWritten, Report, StepFinished
from orchestrator.record.logs import EVENTS, METRICS, SAMPLES, identity_of_step
from orchestrator.record.result import RunFailed

if TYPE_CHECKING:
    from orchestrator.controller.ray_cluster import RayCluster

LOCAL_SECONDS, REMOTE_SECONDS = 1.0, 30.0
"""Reports are acknowledged this often. On S3 that needs an upload of the logs."""


class Handover:
    """This class writes the record, and acknowledges the reports whose effects are stored."""

    def __init__(self, log: EventLog, clock: Clock) -> None:
        self._log, self._clock = log, clock
        self._generation: Generation | None = None
        self._handled = self._handled_before_adoption = self._saved_at_adoption = 0
        self._recorded: tuple[ControllerState, int] | None = None
        self._unstored: deque[StepFinished] = deque()
        self._logged_before: set[tuple[int, float]] = set()
        self._findings_before: set[tuple[str, int, str | None]] = set()
        self._acknowledged_at = -inf

    def begin(self, generation: Generation) -> None:
        self._generation = generation.without_check()
        self._findings_before = set()
        self._handled = self._handled_before_adoption = self._saved_at_adoption = 0

    def continue_from(self, adoption: Adoption, saved_step: int) -> None:
        record, lines = adoption.record, self._log.folder.lines(METRICS)
        self._generation, self._saved_at_adoption = record.generation, saved_step
        self._handled, self._handled_before_adoption = adoption.acknowledged, record.handled
        first = ControllerState.from_json(record.state).step
        first = min([first, saved_step, *(step.metrics["step"] for step in record.unstored)])
        self._logged_before = {identity_of_step(line) for line in lines if line["step"] >= first}
        self._findings_before = {
            (event["kind"], event["step"], event.get("check"))
            for event in events_of_last_generation(self._log.folder)
            if event.get("kind") in ("spike", "corruption")
        }
        for step in record.unstored:
            if self.is_new(step):
                self._log.log(step, is_shown=False)

    def unhandled(self, reports: Iterable[Report]) -> Iterator[Report]:
        """Counts rank 0's next reports, and yields those that no earlier driver has dealt with."""
        for report in reports:
            self._handled += 1
            if isinstance(report, CheckpointWritten):  # Its commit may have been only queued.
                is_due = report.state.step > self._saved_at_adoption
            else:
                is_due = self._handled > self._handled_before_adoption
            if is_due:
                yield report

    def is_new(self, step: StepFinished) -> bool:
        """Returns False if a dead driver has logged this step. Otherwise the caller must log it."""
        if self._logged_before and identity_of_step(step.metrics) in self._logged_before:
            return False
        self._unstored.append(step)
        return True

    def is_logged(self, kind: str | None, fields: Mapping[str, Any]) -> bool:
        """Returns whether a draft or a dead driver has logged this finding of the guards."""
        return (kind, fields.get("step"), fields.get("check")) in self._findings_before

    def write(self, cluster: "RayCluster", state: ControllerState) -> bool:
        """Writes the record if it has changed. Returns whether the stored one is up to date."""
        handled = max(self._handled, self._handled_before_adoption)
        if (state, handled) != self._recorded:
            unstored = tuple(self._unstored.copy())  # The upload thread removes steps from it.
            record = ControllerRecord(state.to_json(), self._generation, handled, unstored)
            if not cluster.write_record(record):
                return False
            self._recorded = state, handled
        return True

    def acknowledge(self, cluster: "RayCluster", state: ControllerState) -> None:
        """Tells rank 0 to drop the handled reports, once their steps and checkpoints are stored."""
        folder, uploads, now = self._log.folder, self._log.uploads, self._clock.now()
        if now - self._acknowledged_at < (REMOTE_SECONDS if folder.remote else LOCAL_SECONDS):
            return
        self._acknowledged_at = now
        if not self.write(cluster, state) or not uploads.is_idle:
            return
        group, handled, steps = cluster.group, self._handled, len(self._unstored)

        def upload_and_acknowledge() -> None:
            folder.upload(METRICS, EVENTS, SAMPLES)
            for _ in range(steps):
                self._unstored.popleft()
            group.acknowledge(handled)

        with suppress(OSError, RunFailed):  # The disk is full, and the next checkpoint says so.
            folder.flush()
            uploads.add(upload_and_acknowledge)
