"""Runs the probes of `doctor` on chosen workers, so that a failure can be blamed on one GPU."""

import re
import time
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from math import inf
from typing import Any, NamedTuple, TypeVar

import ray

from orchestrator.cluster import ray_internals
from orchestrator.cluster.crew import Crew, Hand
from orchestrator.cluster.inventory import living_nodes
from orchestrator.cluster.orders import Ending, Failure
from orchestrator.cluster.team import Team
from orchestrator.planner.hardware import Node
from strategies import Layout

MAX_CONCURRENT_CALLS = 256
Key = TypeVar("Key", bound=Hashable)


@dataclass(frozen=True, eq=False)
class GpuWorker:
    node: Node
    index: str
    """The GPU's id on its node, as `CUDA_VISIBLE_DEVICES` and `nvidia-smi -i` take it."""
    handle: Hand

    @property
    def pid(self) -> int | None:
        return self.handle.pid

    def __str__(self) -> str:
        kind = "Virtual GPU" if self.node.virtual else "GPU"
        return f"{kind} {self.index} of {self.node} (pid {self.pid})"


class Call(NamedTuple):
    """The workers form groups, and each runs `function(grid, *args)`."""

    workers: Sequence[GpuWorker]
    function: Callable[..., Any]
    args: tuple[Any, ...] = ()
    tp: int = 1
    """This many consecutive workers form a TP group. The groups are replicas of each other."""


class DiagnosticPool:
    def __init__(self, crew: Crew, hang_timeout_s: float) -> None:
        self._crew, self._hang_timeout_s = crew, hang_timeout_s
        self._workers: list[GpuWorker] = []

    def start(self, nodes: Sequence[Node]) -> list[Failure]:
        """Starts a worker on every free GPU, and returns the failures of those that did not."""
        crew = self._crew
        crew.hire([node for node in nodes for _ in range(node.gpus)])
        failures = self._wait_until_warm()
        unnamed = [GpuWorker(hand.node, "?", hand) for hand in crew.hands]
        endings = self.run({w: Call([w], _gpu_ids) for w in unnamed}, take_turns=False)
        for worker, ending in endings.items():
            if ending.failure:
                failures.append(ending.failure)
                continue
            # On a cluster with no GPU resource, Ray gives a virtual GPU no id.
            position = sum(other.node.id == worker.node.id for other in self._workers)
            index = ending.result[0] if ending.result else position
            self._workers.append(GpuWorker(worker.node, str(index), worker.handle))
        self._workers.sort(key=lambda w: (w.node.host, w.node.id, len(w.index), w.index))
        return failures

    def _wait_until_warm(self) -> list[Failure]:
        """A worker that needs far longer than the first half of them is given up as stuck."""
        crew, failures, started, limit = self._crew, [], time.monotonic(), inf
        while cold := [hand for hand in crew.hands if not hand.is_warm]:
            waited = time.monotonic() - started
            if 2 * len(cold) <= len(crew.hands):
                limit = min(limit, 2 * waited + 2 * self._hang_timeout_s)
            if waited > limit:
                crew.dismiss(cold)
                for hand in cold:
                    detail = (
                        f"A worker on {hand.node} (pid {hand.pid}) was not ready after "
                        f"{waited:.0f} s, long after the others. Its GPU may be stuck."
                    )
                    failures.append(Failure("hang", detail, frozenset({hand.node.id})))
            failures += crew.review(0.1)
        return failures

    @property
    def workers(self) -> list[GpuWorker]:
        """The workers that are still alive, node by node."""
        alive = set(self._crew.hands)
        return [worker for worker in self._workers if worker.handle in alive]

    def by_node(self) -> dict[Node, list[GpuWorker]]:
        found: dict[Node, list[GpuWorker]] = {}
        for worker in self.workers:
            found.setdefault(worker.node, []).append(worker)
        return found

    def kill(self, worker: GpuWorker) -> None:
        self._crew.dismiss([worker.handle])

    def run(
        self, calls: Mapping[Key, Call], *, hang_timeouts: float = 2, take_turns: bool = True
    ) -> dict[Key, Ending]:
        """Returns rank 0's result or the failure of each call whose workers were still alive.

        Calls run at the same time unless they share a worker. With `take_turns`, calls on the
        virtual GPUs of one host run one after another too, as those share its cores. A call fails
        if it takes longer than `hang_timeouts` times `elastic.hang_timeout_s`.
        """
        timeout_s = hang_timeouts * self._hang_timeout_s
        endings: dict[Key, Ending] = {}
        with ThreadPoolExecutor(MAX_CONCURRENT_CALLS) as threads:
            try:
                for keys in _batches(calls, take_turns):
                    teams = {key: team for key in keys if (team := self._team(calls[key]))}
                    futures = {
                        key: threads.submit(
                            team.call, calls[key].function, *calls[key].args, seconds=timeout_s
                        )
                        for key, team in teams.items()
                    }
                    endings |= {key: future.result() for key, future in futures.items()}
            except BaseException:  # After Ctrl-C, the threads end once their workers are dead.
                threads.shutdown(wait=False, cancel_futures=True)
                self._crew.dismiss(self._crew.hands)
                raise
        return {key: endings[key] for key in calls if key in endings}

    def _team(self, call: Call) -> Team | None:
        hands = [worker.handle for worker in call.workers]
        if not set(hands) <= set(self._crew.hands):
            return None
        # A team takes the first workers that the crew lists for each node.
        self._crew.hands = list(dict.fromkeys([*hands, *self._crew.hands]))
        layout = Layout(dp=len(hands) // call.tp, tp=call.tp, stages=(1,))
        return Team(self._crew, layout, [hand.node for hand in hands], self._hang_timeout_s)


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
    return {n: facts["NodeManagerHostname"] for n, facts in living_nodes().items() if free.get(n)}


def reason_for(failure: Failure) -> str:
    """Returns a failure as one line. Of a traceback, it keeps the exception's first line."""
    raised = re.findall(r"^  .*\n(\S.*)", failure.detail, re.MULTILINE)
    text = f"It raised {raised[-1]}" if raised else " ".join(failure.detail.split())
    return f"{text.rstrip('.')}."
