"""A worker group is the driver's view of one generation: the workers that form one torch world."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from math import inf
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayError, RayTaskError

from orchestrator.cluster.actors import finished, results_by
from orchestrator.cluster.health import POLL_SECONDS, HealthMonitor
from orchestrator.cluster.worker_pool import WorkerHandle, WorkerPool
from orchestrator.planner.hardware import Node
from orchestrator.protocol.reports import Report
from orchestrator.protocol.worker import Failure, RankAssignment, TrainRequest, WorkerResult
from orchestrator.state.snapshot_index import SnapshotChunk
from strategies import Layout

REPORT_WAIT_SECONDS = 0.25
RETURN_SECONDS = 15
"""After an abort, a rank has at least this long to return. Then its process is replaced."""
RETURN_AFTER_FATAL_ERROR_SECONDS = 2
MAX_POLLING_SHARE = 0.1
"""Polling thousands of calls is slow, so it may take only this share of the driver's time."""


class RunningGeneration(NamedTuple):
    """A dead driver has started this generation. `handles` are the ranks that are still alive."""

    number: int
    handles: list[WorkerHandle]
    acknowledged: int


class WorkerGroup:
    """This class runs one `train` or one `call` on warm workers. `nodes` has each rank's node."""

    def __init__(
        self,
        pool: WorkerPool,
        layout: Layout,
        nodes: Sequence[Node],
        timeout_s: float,
        adopted: RunningGeneration | None = None,
    ) -> None:
        begun = adopted or RunningGeneration(pool.next_generation(), pool.select(nodes), 0)
        self.generation, self.handles, self._acknowledged = begun
        self._received = begun.acknowledged
        self._pool, self._layout = pool, layout
        self._health = HealthMonitor(pool, self.handles, timeout_s)
        self._running: dict[WorkerHandle, Any] = {}
        self._results: dict[WorkerHandle, WorkerResult] = {}
        self._unusable: set[WorkerHandle] = set()
        """The process of each of these workers has ended, or its CUDA context has failed."""
        self._reports_call: Any = None
        self._next_collect_at = 0.0
        if adopted:
            self._running = {h: h.actor.result.remote(self.generation) for h in self.handles}

    def set_patience(self, step_seconds: float, failures_in_a_row: int) -> None:
        """Gives an adopted group the figures from which its time limits follow."""
        self._health.longest_step, self._health.failures_in_a_row = step_seconds, failures_in_a_row

    def workers(self) -> list[dict[str, Any]]:
        """Returns each rank's node, process, GPU and place in the layout, for the `plan` event."""
        return [
            {"rank": rank, "node": handle.node.id, "host": handle.node.host, "pid": handle.pid}
            | {"gpu": handle.gpu}
            | self._layout.position(rank)._asdict()
            for rank, handle in enumerate(self.handles)
        ]

    def train(self, request: TrainRequest, replicas: dict[str, list[str]]) -> None:
        """Starts training, and does not wait. `replicas` is a result of `replica_placement`."""
        shared = ray.put(request)
        self._health.failures_in_a_row = request.failures_in_a_row

        def send(handle: WorkerHandle, assignment: RankAssignment) -> Any:
            name = f"training as {self._layout.describe(assignment.rank)}"
            method = handle.actor.train.options(name=name)
            return method.remote(assignment, shared, replicas[handle.node.id])

        self._start(send)

    def call(self, work: Callable[..., Any], *args: Any, seconds: float = inf) -> WorkerResult:
        """Runs `work(grid, *args)` on all ranks. Returns rank 0's result, or the failure."""
        self._start(lambda handle, assignment: handle.actor.call.remote(assignment, work, *args))
        deadline = time.monotonic() + seconds
        while self.is_running and time.monotonic() < deadline:
            self.poll()
        timeout = Failure("hang", f"It took more than {seconds} s.") if self.is_running else None
        failure = self.shutdown() or timeout
        return WorkerResult(failure) if failure else self._results[self.handles[0]]

    def _start(self, send: Callable[[WorkerHandle, RankAssignment], Any]) -> None:
        listening = {0: self.handles[0].actor.listen.remote()}
        while not finished(listening, POLL_SECONDS) and not self._health.has_failure():
            pass
        if not (address := results_by(listening, 0).get(0)):
            detail = "Rank 0 could not open an address for the rendezvous."
            failure = Failure("hang", detail, in_collective=True)
            self._results[self.handles[0]] = WorkerResult(failure)
            return
        for rank, handle in enumerate(self.handles):
            assignment = RankAssignment(self.generation, self._layout, rank, address)
            self._running[handle] = send(handle, assignment)

    def request(self, what: str) -> None:
        """Asks the ranks to "stop" or to "pause" after a step. Rank 0 tells the other ranks."""
        self.handles[0].actor.signal.remote(self.generation, what)

    @property
    def is_running(self) -> bool:
        """Returns False once all ranks have returned, or anything has failed."""
        if (started := time.monotonic()) >= self._next_collect_at:
            self._collect(0)
            self._next_collect_at = started + (time.monotonic() - started) / MAX_POLLING_SHARE
        failed = any(result.failure for result in self._results.values())
        return bool(self._running) and not failed and not self._health.has_failure()

    def poll(self) -> list[Report]:
        """Returns rank 0's new reports. Rank 0 keeps them until they are acknowledged."""
        self._reports_call = self._reports_call or self._ask_for_reports(REPORT_WAIT_SECONDS)
        if not finished({0: self._reports_call}, POLL_SECONDS):
            return []
        reports = _reports_of(self._reports_call, deadline=0)
        self._reports_call, self._received = None, self._received + len(reports)
        self._health.observe(reports)
        return reports

    def last_reports(self) -> list[Report]:
        """Returns the reports that `poll` has not returned. Call this after `shutdown`."""
        if not self.handles or self.handles[0] not in self._pool.handles:
            return []
        return _reports_of(self._ask_for_reports(0), time.monotonic() + self._health.timeout_s)

    def acknowledge(self, count: int) -> None:
        """Lets rank 0 drop this many of its first reports. The next `poll` tells it so."""
        self._acknowledged = count

    def _ask_for_reports(self, wait_seconds: float) -> Any:
        method = self.handles[0].actor.reports
        return method.remote(self.generation, self._received, self._acknowledged, wait_seconds)

    def shutdown(self) -> Failure | None:
        """Ends the work on every rank, kills the unusable workers, and returns the failure."""
        if len(self._results) == len(self.handles) and not self._first_error():
            return None
        # All ranks are cancelled before any is aborted. An abort can end a peer's collective with
        # garbage, and that peer must know by then not to use the result.
        lost = self._health.check_all(lambda actor: actor.signal.remote(self.generation, "cancel"))
        error = self._first_error()
        self._running = {h: call for h, call in self._running.items() if h in self._pool.handles}
        for handle in self._running:
            handle.actor.abort.remote(self.generation)
        if error and error.is_fatal and not lost and not self._health.longest_step:
            # The run ends, and no step has finished, so the ranks have no state worth waiting for.
            self._collect(RETURN_AFTER_FATAL_ERROR_SECONDS)
        else:
            self._collect(max(RETURN_SECONDS, 2 * self._health.longest_step))
        self._pool.kill({*self._running, *self._unusable})
        return lost or error

    def live_shards(self) -> list[tuple[WorkerHandle, SnapshotChunk]]:
        """Lists the state that each surviving rank still has in memory after `shutdown`."""
        shards = {handle: result.live_shards for handle, result in self._results.items()}
        return [(handle, chunk) for handle in self._pool.handles if (chunk := shards.get(handle))]

    def _first_error(self) -> Failure | None:
        """Returns the earliest error. A broken collective counts last, as it is only an effect."""
        self._collect(0)
        failures = [result.failure for result in self._results.values() if result.failure]
        return min(failures, key=lambda one: (one.in_collective, one.time), default=None)

    def _collect(self, wait_seconds: float) -> None:
        for handle in finished(self._running, wait_seconds):
            self._results[handle] = self._result_of(handle, self._running.pop(handle))

    def _result_of(self, handle: WorkerHandle, call: Any) -> WorkerResult:
        try:
            result: WorkerResult = ray.get(call)
        except RayTaskError as error:
            return WorkerResult(Failure("error", str(error)))
        except RayError:
            self._unusable.add(handle)
            return WorkerResult(Failure("hang", "A rank was lost.", in_collective=True))
        if (failure := result.failure) and failure.cause == "hardware":
            self._unusable.add(handle)
            detail = f"{failure.detail.rstrip('.')}. It was process {handle.pid} on {handle.node}."
            return WorkerResult(replace(failure, detail=detail, nodes=frozenset({handle.node.id})))
        return result


def _reports_of(call: Any, deadline: float) -> list[Report]:
    return results_by({0: call}, deadline).get(0, [])
