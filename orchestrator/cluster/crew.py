"""The workers that a run holds, whether they train, warm up or stand by."""

import pickle
import time
import uuid
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import PurePosixPath
from typing import Any, Self

import ray

from orchestrator.cluster.actors import PULSE_SECONDS, START_SECONDS, finished, on_node, why_dead
from orchestrator.cluster.holders import Holders
from orchestrator.cluster.inventory import Inventory
from orchestrator.cluster.orders import Failure
from orchestrator.cluster.parcels import Parcel
from orchestrator.cluster.run_files import FileCollector
from orchestrator.cluster.worker import THREADS, Worker
from orchestrator.config.schema import ElasticConfig
from orchestrator.engine.job import Job
from orchestrator.planner.hardware import Node
from strategies import Layout

WARM_SECONDS = 600
PATIENCE_WHILE_WARMING = 4
"""Times the hang timeout. Loading a large library stops all of a process's threads."""


@dataclass(eq=False)
class Hand:
    node: Node
    actor: Any
    waits_for: Any
    """The call for its pid, then the one that warms it, then nothing."""
    title: str = "Worker"
    pid: int | None = None
    hired_at: float = field(default_factory=time.monotonic)
    pulse: tuple[Any, float] | None = None
    """While it warms up: the last one that it was sent, and when."""

    @property
    def is_warm(self) -> bool:
        return self.waits_for is None


class Crew:
    def __init__(self, job: Job | None = None) -> None:
        """The workers warm up for the job's model and kernels."""
        self._job = pickle.dumps(job) if job else None
        self.parcels = [Parcel.of(folder) for folder in job.folders] if job else []
        run = PurePosixPath(job.config.run.dir or "").name if job else "survey"
        self._prefix = f"orchestrator/{run}/{uuid.uuid4().hex[:4]}"
        self._patience = (job.config.elastic if job else ElasticConfig()).hang_timeout_s
        self._actor: Any = ray.remote(max_concurrency=THREADS)(Worker)
        """Made once, as Ray keeps every such class for good."""
        self._hired = count()
        self._generations = count()
        self.hands: list[Hand] = []
        self.holders = Holders(self._prefix)
        self.files = FileCollector()
        self._quarantined: dict[str, set[str]] = defaultdict(set)
        self._placeholders: list[Hand] = []
        """These idle actors hold quarantined GPUs, so that Ray hands out the node's other ones."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.dismiss(self.hands)
        self.holders.dismiss(list(self.holders.actors))

    def next_generation(self) -> int:
        return next(self._generations)

    def warm_up_for(self, job: Job) -> None:
        """Has later workers warm up for the precision and the kernels that a plan has settled."""
        self._job = pickle.dumps(job)

    def count(self, *, warm: bool = False) -> Counter[str]:
        """By node."""
        return Counter(hand.node.id for hand in list(self.hands) if hand.is_warm or not warm)

    def held(self) -> Counter[str]:
        """Counts the GPUs that this run has reserved on each node, quarantined ones included."""
        return Counter(hand.node.id for hand in (*self.hands, *self._placeholders))

    def quarantine(self, node_id: str, gpu: str) -> None:
        """No later worker will use this GPU."""
        self._quarantined[node_id].add(gpu)

    def can_run(self, nodes: Sequence[Node]) -> bool:
        return not Counter(node.id for node in nodes) - self.count(warm=True)

    def hire(self, nodes: Sequence[Node], layout: Layout | None = None) -> None:
        """Starts what is missing of a worker for each of these."""
        there, gpus = self.count(), int(Inventory.has_gpu_resource())
        for rank, node in enumerate(nodes):
            there[node.id] -= 1
            if there[node.id] < 0:
                title = f"Hired as {layout.describe(rank)}" if layout else "Worker"
                self._start_worker(node, title, gpus)

    def _start_worker(self, node: Node, title: str, gpus: int) -> None:
        name = f"{self._prefix}/worker-{next(self._hired)}"
        actor = self._actor.options(name=name, num_gpus=gpus, **on_node(node.id))
        worker = actor.remote(title, self.files.token)
        self.hands.append(Hand(node, worker, worker.pid.remote(), title))

    def staff(self, nodes: Sequence[Node]) -> Failure | None:
        """Hires, and waits until all are warm."""
        self.hire(nodes)
        while not self.can_run(nodes):
            if failures := self.review(0.1):
                return failures[0]
        return None

    def review(self, wait_seconds: float = 0) -> list[Failure]:
        """Moves the new workers along. Those that fail are dismissed."""
        cold = {hand: hand.waits_for for hand in self.hands if not hand.is_warm}
        problems = {hand: self._advance(hand) for hand in finished(cold, wait_seconds)}
        for hand in (hand for hand in cold if hand not in problems):
            if time.monotonic() - hand.hired_at > (WARM_SECONDS if hand.pid else START_SECONDS):
                why = "it hangs" if hand.pid else "its GPU is taken, or its node is too slow"
                problems[hand] = _not_started(hand, why)
        for hand in self._frozen([hand for hand in cold if hand.pid and hand not in problems]):
            problems[hand] = _not_started(hand, "it is frozen")
        self.dismiss([hand for hand, problem in problems.items() if problem])
        return list(filter(None, problems.values()))

    def _frozen(self, warming: list[Hand]) -> list[Hand]:
        now = time.monotonic()
        due = {h: h.pulse[0] for h in warming if h.pulse and now - h.pulse[1] > PULSE_SECONDS}
        for hand in (*finished(due), *(hand for hand in warming if not hand.pulse)):
            hand.pulse = hand.actor.pulse.remote(), now
        too_long = PATIENCE_WHILE_WARMING * self._patience
        return [hand for hand in warming if hand.pulse and now - hand.pulse[1] > too_long]

    def _advance(self, hand: Hand) -> Failure | None:
        if why := why_dead(hand.waits_for):
            return _not_started(hand, why)
        answer = ray.get(hand.waits_for)
        if hand.pid is None:
            hand.pid = answer
            self.files.expect(hand.node.id)
            hand.waits_for = hand.actor.warm.options(name="warming up").remote(
                hand.node.virtual, self._job, self.parcels, self._quarantined[hand.node.id]
            )
            return None
        if answer == "quarantined":
            self.hands = [other for other in self.hands if other is not hand]
            self._placeholders.append(hand)
            self._start_worker(hand.node, hand.title, gpus=1)
            return None
        hand.waits_for = None
        return answer and replace(answer, nodes=frozenset({hand.node.id}))

    def pick(self, nodes: Sequence[Node]) -> list[Hand]:
        """A warm worker on each of these, the longest-serving first."""
        free: dict[str, deque[Hand]] = defaultdict(deque)
        for hand in (hand for hand in self.hands if hand.is_warm):
            free[hand.node.id].append(hand)
        return [free[node.id].popleft() for node in nodes]

    def dismiss(self, hands: Iterable[Hand]) -> None:
        leaving = set(hands)
        self.hands = [hand for hand in self.hands if hand not in leaving]
        if self._placeholders:  # one that is alone would keep the autoscaler from removing its node
            in_use = self.count()
            leaving |= {hand for hand in self._placeholders if not in_use[hand.node.id]}
            self._placeholders = [hand for hand in self._placeholders if hand not in leaving]
        for hand in leaving:
            ray.kill(hand.actor)

    def give_up(self, nodes: Iterable[str]) -> None:
        """All that is on these nodes."""
        gone = set(nodes)
        self.dismiss([hand for hand in self.hands if hand.node.id in gone])
        self.holders.dismiss(gone)


def _not_started(hand: Hand, why: str) -> Failure:
    detail = f"A worker on {hand.node} could not be started: {why}."
    return Failure("worker_died", detail, frozenset({hand.node.id}))
