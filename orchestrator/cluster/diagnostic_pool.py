"""This module runs `doctor`'s probes on chosen workers, so that a fault points to one GPU."""

import re
import time
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from math import inf
from typing import Any, NamedTuple, TypeVar

import ray

from orchestrator.cluster import ray_internals
from orchestrator.cluster.nodes.discovery import alive_nodes
from orchestrator.cluster.worker_group import WorkerGroup
from orchestrator.cluster.worker_pool import POLL_SECONDS, WorkerHandle, WorkerPool
from orchestrator.planner.hardware import Node
from orchestrator.protocol.worker import Failure, WorkerResult
from strategies import Layout

MAX_CONCURRENT_CALLS = 256
Key = TypeVar("Key", bound=Hashable)


@dataclass(frozen=True, eq=False)
class GpuWorker:
    node: Node
    index: str
    """This is the GPU's id on its node, as `CUDA_VISIBLE_DEVICES` and `nvidia-smi -i` take it."""
    handle: WorkerHandle

    @property
    def pid(self) -> int | None:
        return self.handle.pid

    def __str__(self) -> str:
        kind = "Virtual GPU" if self.node.virtual else "GPU"
        return f"{kind} {self.index} of {self.node} (pid {self.pid})"


class Call(NamedTuple):
    """In a call, the workers form process groups, and each of them runs `function(grid, *args)`."""

    workers: Sequence[GpuWorker]
    function: Callable[..., Any]
    args: tuple[Any, ...] = ()
    tp: int = 1
    """This many consecutive workers form a TP group. The groups are replicas of each other."""


class DiagnosticPool:
    """This class has one worker on each free GPU, and runs many small calls on them at once."""

    def __init__(self, pool: WorkerPool, hang_timeout_s: float) -> None:
        self._pool, self._hang_timeout_s = pool, hang_timeout_s
        self._workers: list[GpuWorker] = []

    def start(self, nodes: Sequence[Node]) -> list[Failure]:
        """Starts a worker on every free GPU. Returns a failure for each that does not start."""
        pool = self._pool
        pool.start_workers([node for node in nodes for _ in range(node.gpus)])
        failures = self._wait_until_warm()
        unnamed = [GpuWorker(handle.node, "?", handle) for handle in pool.handles]
        results = self.run({w: Call([w], _gpu_ids) for w in unnamed}, take_turns=False)
        for worker, result in results.items():
            if result.failure:
                failures.append(result.failure)
                continue
            # On a cluster with no GPU resource, Ray gives a virtual GPU no id.
            position = sum(other.node.id == worker.node.id for other in self._workers)
            index = result.result[0] if result.result else position
            self._workers.append(GpuWorker(worker.node, str(index), worker.handle))
        self._workers.sort(key=lambda w: (w.node.host, w.node.id, len(w.index), w.index))
        return failures

    def _wait_until_warm(self) -> list[Failure]:
        """Waits for all workers, but kills any that takes far longer than the faster half did."""
        pool, failures, started, limit = self._pool, [], time.monotonic(), inf
        while cold := [handle for handle in pool.handles if not handle.is_warm]:
            waited = time.monotonic() - started
            if 2 * len(cold) <= len(pool.handles):
                limit = min(limit, 2 * waited + 2 * self._hang_timeout_s)
            if waited > limit:
                pool.kill(cold)
                for handle in cold:
                    detail = (
                        f"A worker on {handle.node} (pid {handle.pid}) was not ready after "
                        f"{waited:.0f} s, long after the others. Its GPU may be stuck."
                    )
                    failures.append(Failure("hang", detail, frozenset({handle.node.id})))
            failures += pool.poll_startup(POLL_SECONDS)
        return failures

    @property
    def workers(self) -> list[GpuWorker]:
        alive = set(self._pool.handles)
        return [worker for worker in self._workers if worker.handle in alive]

    def by_node(self) -> dict[Node, list[GpuWorker]]:
        found: dict[Node, list[GpuWorker]] = {}
        for worker in self.workers:
            found.setdefault(worker.node, []).append(worker)
        return found

    def kill(self, worker: GpuWorker) -> None:
        self._pool.kill([worker.handle])

    def run(
        self, calls: Mapping[Key, Call], *, hang_timeouts: float = 2, take_turns: bool = True
    ) -> dict[Key, WorkerResult]:
        """Returns rank 0's result or the failure of each call whose workers were still alive.

        Calls run at the same time unless they share a worker. With `take_turns`, calls on the
        virtual GPUs of one host run one after another too, as those share its cores. A call fails
        if it takes longer than `hang_timeouts` times `elastic.hang_timeout_s`.
        """
        timeout_s = hang_timeouts * self._hang_timeout_s
        results: dict[Key, WorkerResult] = {}

        def run_one(key: Key, group: WorkerGroup) -> WorkerResult:
            return group.call(calls[key].function, *calls[key].args, seconds=timeout_s)

        with ThreadPoolExecutor(MAX_CONCURRENT_CALLS) as threads:
            try:
                for keys in _batches(calls, take_turns):
                    groups = {key: group for key in keys if (group := self._group(calls[key]))}
                    futures = {key: threads.submit(run_one, key, groups[key]) for key in groups}
                    results |= {key: future.result() for key, future in futures.items()}
            except BaseException:  # After Ctrl-C, the threads end once their workers are dead.
                threads.shutdown(wait=False, cancel_futures=True)
                self._pool.kill(self._pool.handles)
                raise
        return {key: results[key] for key in calls if key in results}

    def _group(self, call: Call) -> WorkerGroup | None:
        handles = [worker.handle for worker in call.workers]
        if not set(handles) <= set(self._pool.handles):
            return None
        # A group takes the pool's first workers on each node, so these are moved to the front.
        self._pool.handles = list(dict.fromkeys([*handles, *self._pool.handles]))
        layout = Layout(dp=len(handles) // call.tp, tp=call.tp, stages=(1,))
        return WorkerGroup(self._pool, layout, [h.node for h in handles], self._hang_timeout_s)


def _batches(calls: Mapping[Key, Call], take_turns: bool) -> Iterator[list[Key]]:
    """Yields the keys in batches, in which no two calls need the same worker or the same cores."""
    waiting = {
        key: {w.node.host if take_turns and w.node.virtual else w for w in call.workers}
        for key, call in calls.items()
    }
    while waiting:
        batch: list[Key] = []
        busy: set[object] = set()
        for key, needs in list(waiting.items()):
            if busy.isdisjoint(needs):
                batch.append(key)
                busy.update(waiting.pop(key))
        yield batch


def _gpu_ids(_grid: object) -> list[Any]:
    return list(ray.get_gpu_ids())


def hosts_with_free_gpus() -> dict[str, str]:
    """Maps the id of each node on which Ray counts a free GPU to its host's name."""
    free = ray_internals.free_gpus()
    return {n: info["NodeManagerHostname"] for n, info in alive_nodes().items() if free.get(n)}


def reason_for(failure: Failure) -> str:
    """Returns a failure as one line. A traceback is cut down to the exception's first line."""
    raised = re.findall(r"^  .*\n(\S.*)", failure.detail, re.MULTILINE)
    text = f"It raised {raised[-1]}" if raised else " ".join(failure.detail.split())
    return f"{text.rstrip('.')}."
