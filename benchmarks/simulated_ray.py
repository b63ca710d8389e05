"""A stand-in for Ray and for the workers, under which the real driver can lead thousands of ranks.

Calls are answered at once and in this process, so Ray's own cost for each is not in any time.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import ray

from orchestrator.cluster import rescue, watch
from orchestrator.cluster.holders import Holder
from orchestrator.cluster.orders import Ending, Orders, Pulse, Seat
from orchestrator.control import staffing
from orchestrator.engine.job import Ready, Report, Stepped
from orchestrator.state.ledger import Extent, Moment, Part, Whole
from orchestrator.state.manifest import Progress

BOXES_OF_A_RANK = 60
STEP_SECONDS = 0.5


@dataclass(eq=False)
class Call:
    value: Any
    ready_at: float = 0.0
    actor: Any = None


@dataclass(eq=False)
class Actor:
    world: "World"
    node: str
    body: Any
    is_dead: bool = False

    def __getattr__(self, name: str) -> "Method":
        return Method(self, getattr(self.body, name))


@dataclass
class Method:
    actor: Actor
    work: Callable[..., Any]

    def options(self, **_: Any) -> "Method":
        return self

    def remote(self, *args: Any) -> Call:
        self.actor.world.calls += 1
        value = None if self.actor.is_dead else self.work(*args)
        call = value if isinstance(value, Call) else Call(value)
        call.actor = self.actor
        return call


class Worker:
    def __init__(self, world: "World") -> None:
        self._world = world

    def pid(self) -> int:
        return 1

    def listen(self) -> str:
        return "nowhere"

    def pulse(self) -> Pulse:
        return Pulse()

    def warm(self, *_: Any) -> None:
        return

    signal = rest = end_reports = warm

    def cut(self, _generation: int) -> None:
        self.training.ready_at = 0.0

    def train(self, seat: Seat, orders: Orders, vault: list[str]) -> Call:
        """Its one snapshot is of the plan's first step."""
        world = self._world
        self._step = first = orders.origin.moment.step if isinstance(orders.origin, Whole) else 0
        self._news: list[Report] = [Ready(first)]
        boxes = (Extent(f"w{n}", (1,), (seat.rank,), (1,)) for n in range(BOXES_OF_A_RANK))
        total, moment = BOXES_OF_A_RANK * seat.layout.gpus, Moment(first + 1, seat.generation)
        with world.not_the_drivers():
            part = Part(f"{moment} {seat.rank}", moment, tuple(boxes), Progress(first + 1), total)
            for node in vault:
                orders.holders[node].body.keep((part, []), moment)
        world.ranks = seat.layout.gpus
        self.training = Call(Ending(), float("inf"))
        return self.training

    def reports(self, _generation: int, wait_seconds: float) -> Any:
        if self._news or not wait_seconds:
            news, self._news = self._news, []
            return news
        self._step += 1
        line = {"step": self._step, "time": time.time(), "loss": 1.0, "gpus": self._world.ranks}
        line |= {"step_seconds": STEP_SECONDS, "tokens_per_second": 1.0, "peak_memory_gib": 1.0}
        line |= {"tokens": 1, "target_tokens": 1, "attended_pairs": 1}
        return Call([Stepped(line)], time.monotonic() + STEP_SECONDS)


@dataclass
class World:
    living: set[str]
    actors: list[Actor] = field(default_factory=list)
    calls: int = 0
    ranks: int = 0
    own_seconds: float = 0.0

    @contextmanager
    def not_the_drivers(self) -> Iterator[None]:
        started = time.thread_time()
        yield
        self.own_seconds += time.thread_time() - started

    def kill_node(self, node: str) -> None:
        self.living.remove(node)
        for actor in self.actors:
            actor.is_dead |= actor.node == node

    def _remote(self, **_: Any) -> Callable[[type], Any]:
        def options(kind: type, scheduling_strategy: Any, **_: Any) -> Any:
            def remote(*_: Any) -> Actor:
                body = Holder() if kind is Holder else Worker(self)
                self.actors.append(Actor(self, scheduling_strategy.node_id, body))
                return self.actors[-1]

            return SimpleNamespace(remote=remote)

        return lambda kind: SimpleNamespace(options=partial(options, kind))

    def _wait(self, calls: list[Call], num_returns: int, timeout: float) -> tuple[list[Call], None]:
        def done() -> list[Call]:
            now = time.monotonic()
            return [c for c in calls if c.ready_at <= now or c.actor.is_dead]

        if len(found := done()) < num_returns and timeout:
            time.sleep(min(timeout, 0.05))
        return found, None

    @staticmethod
    def _get(call: Call) -> Any:
        if call.actor.is_dead:
            raise ray.exceptions.RayActorError
        return call.value

    @contextmanager
    def in_place_of_ray(self) -> Iterator[None]:
        fakes: dict[str, Any] = {
            "remote": self._remote,
            "wait": self._wait,
            "get": self._get,
            "put": lambda x: x,
        }
        with ExitStack() as stack:
            stack.enter_context(patch.multiple(ray, **fakes, kill=lambda _: None, nodes=list))
            stack.enter_context(patch.object(staffing, "ask_autoscaler"))
            for module in (watch, rescue):
                living = partial(dict.fromkeys, self.living)
                stack.enter_context(patch.object(module, "living_nodes", living))
            yield
