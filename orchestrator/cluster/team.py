"""The workers of one plan, as the driver sees them."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Self

import ray
from ray.exceptions import RayError

from orchestrator.cluster import ray_internals
from orchestrator.cluster.inventory import Inventory, living_nodes, on_node
from orchestrator.cluster.worker import Failure, Orders, Worker
from orchestrator.engine.job import Report
from orchestrator.planner.hardware import Node
from strategies import Layout

START_SECONDS = 45
ANSWER_SECONDS = 10
POLL_SECONDS = 0.25


class NotPlaced(Exception):
    """A GPU of the plan was lost or taken by another job before its worker started."""


class TeamFailed(Exception):
    def __init__(self, failure: Failure) -> None:
        self.failure = failure


class Team:
    """Holds all the GPUs of a plan or none, so two runs cannot each wait for the other's half."""

    def __init__(self, layout: Layout, nodes: Sequence[Node]) -> None:
        self._layout, self._nodes = layout, nodes
        self._gpus_each = int(Inventory.has_gpu_resource())
        actor = ray.remote(num_gpus=self._gpus_each, max_concurrency=4)(Worker)
        self._actors = [actor.options(**on_node(node.id)).remote() for node in nodes]
        self._training: list[Any] = []
        self._asking: Any = None
        self._pids: list[int] = []
        self.failure: Failure | None = None

    def __enter__(self) -> Self:
        try:
            self._pids = ray.get([a.pid.remote() for a in self._actors], timeout=START_SECONDS)
            self._address = ray.get(self._actors[0].listen.remote(), timeout=ANSWER_SECONDS)
        except BaseException as error:
            self.__exit__()
            if isinstance(error, RayError):
                raise NotPlaced(str(error).strip().splitlines()[0]) from None
            raise
        return self

    def __exit__(self, *_: object) -> None:
        for actor in self._actors:
            ray.kill(actor)
        self._wait_until_released()

    def _wait_until_released(self) -> None:
        """Ray frees a killed actor's GPU a moment later. The next plan should count it."""
        held = Counter(node.id for node in self._nodes if self._gpus_each)
        deadline = time.monotonic() + ANSWER_SECONDS
        while time.monotonic() < deadline:
            free, living = ray_internals.free_gpus(), living_nodes()
            if all(free.get(node, 0) >= count for node, count in held.items() if node in living):
                return
            time.sleep(0.1)

    def workers(self) -> list[dict[str, Any]]:
        return [
            {"rank": rank, "node": node.id, "host": node.host, "pid": pid}
            | self._layout.position(rank)._asdict()
            for rank, (node, pid) in enumerate(zip(self._nodes, self._pids, strict=True))
        ]

    def call(self, work: Callable[..., Any], *args: Any, timeout: float | None = None) -> Any:
        """Rank 0's result of `work(grid, *args)`, which all ranks run."""
        place = self._layout, self._nodes[0].virtual, self._address
        calls = [a.call.remote(work, args, rank, *place) for rank, a in enumerate(self._actors)]
        waiting = calls
        while waiting:
            ended, waiting = ray.wait(waiting, timeout=timeout)
            if not ended:
                raise TeamFailed(Failure("error", f"It took more than {timeout} s."))
            if isinstance(outcome := _outcome(ended[0]), Failure):
                raise TeamFailed(self._diagnose([outcome]))
        return ray.get(calls[0])

    def start(self, orders: Orders) -> None:
        shared = ray.put(orders)
        self._training = [
            actor.train.remote(shared, rank, self._address)
            for rank, actor in enumerate(self._actors)
        ]

    def request_stop(self) -> None:
        self._actors[0].stop.remote()

    @property
    def is_training(self) -> bool:
        return bool(self._training)

    def poll(self) -> list[Report]:
        """Rank 0's new reports. After the last of them `is_training` is false."""
        ended, self._training = ray.wait(self._training, num_returns=len(self._training), timeout=0)
        if any(outcomes := list(map(_outcome, ended))):
            self.failure, self._training = self._diagnose(outcomes), []
        if self._training:
            return self._fetch_reports(POLL_SECONDS, patience=1)
        overdue = self._fetch_reports(0, ANSWER_SECONDS) if self._asking else []
        return overdue + self._fetch_reports(0, ANSWER_SECONDS)

    def _fetch_reports(self, wait: float, patience: float) -> list[Report]:
        """A call that is slow to answer is kept for the next time, so that no report is lost."""
        call = self._asking or self._actors[0].reports.remote(wait)
        self._asking = None if ray.wait([call], timeout=patience)[0] else call
        with suppress(RayError):  # if rank 0 is gone, its call to `train` says so
            return [] if self._asking else ray.get(call)
        return []

    def _diagnose(self, outcomes: list[Failure | None]) -> Failure:
        """A death makes its neighbours' collectives fail, so deaths are looked for first."""
        calls = [actor.pid.remote() for actor in self._actors]
        ray.wait(calls, num_returns=len(calls), timeout=ANSWER_SECONDS)
        answers = zip(self.workers(), map(_death, calls), strict=True)
        dead = [worker | {"why": why} for worker, why in answers if why]
        if not dead:
            return min(filter(None, outcomes), key=lambda failure: failure.time)
        living = living_nodes()
        if gone := [worker for worker in dead if worker["node"] not in living]:
            return Failure("node_died", f"Node {gone[0]['node'][:8]} on {gone[0]['host']} died.")
        detail = "Rank {rank} (process {pid} on {host}) died: {why}."
        return Failure("worker_died", detail.format(**dead[0]))


def _outcome(call: Any) -> Failure | None:
    try:
        return ray.get(call)
    except ray.exceptions.RayTaskError as error:
        return Failure("error", str(error))
    except RayError as error:
        return Failure("worker_died", str(error))


def _death(call: Any) -> str | None:
    """What Ray knows of a worker's death. One that is merely slow to answer is alive."""
    try:
        with suppress(ray.exceptions.GetTimeoutError):
            ray.get(call, timeout=0)
    except RayError as error:
        if isinstance(error, ray.exceptions.OutOfMemoryError) or "low on memory" in str(error):
            return "Ray ended it, as the host ran out of memory"
        return "it was killed, or it crashed"
    return None
