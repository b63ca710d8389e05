"""The workers of one generation, as the driver sees them."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from orchestrator.cluster.actors import finished, results_by
from orchestrator.cluster.crew import Crew, Hand
from orchestrator.cluster.orders import Ending, Failure, Orders, Seat
from orchestrator.cluster.watch import Watch
from orchestrator.engine.job import Report
from orchestrator.planner.hardware import Node
from orchestrator.state.ledger import Part
from strategies import Layout

POLL_SECONDS = 0.05
RETURN_SECONDS = 15
"""For a rank to come back once it is cut free. One that does not is replaced."""
RETURN_AFTER_AN_ERROR_SECONDS = 2


class Team:
    def __init__(self, crew: Crew, layout: Layout, nodes: Sequence[Node], patience: float) -> None:
        self.hands = crew.pick(nodes)
        self.generation = crew.next_generation()
        self._crew, self._layout = crew, layout
        self._watch = Watch(crew, self.hands, patience)
        self._working: dict[Hand, Any] = {}
        self._endings: dict[Hand, Ending] = {}
        self._unusable: set[Hand] = set()
        """The process of each of these has ended, or its CUDA context has failed."""
        self._asking: Any = None
        self._looks_again_at = 0.0

    def workers(self) -> list[dict[str, Any]]:
        return [
            {"rank": rank, "node": hand.node.id, "host": hand.node.host, "pid": hand.pid}
            | self._layout.position(rank)._asdict()
            for rank, hand in enumerate(self.hands)
        ]

    def train(self, orders: Orders, vaults: dict[str, list[str]]) -> None:
        shared = ray.put(orders)

        def send(hand: Hand, seat: Seat) -> Any:
            named = hand.actor.train.options(name=f"training as {self._layout.describe(seat.rank)}")
            return named.remote(seat, shared, vaults[hand.node.id])

        self._start(send)

    def call(self, work: Callable[..., Any], *args: Any, seconds: float = float("inf")) -> Ending:
        """All ranks run `work(grid, *args)`. Gives rank 0's result, or what went wrong."""
        self._start(lambda hand, seat: hand.actor.call.remote(seat, work, *args))
        deadline = time.monotonic() + seconds
        while self.is_working and time.monotonic() < deadline:
            self.poll()
        late = Failure("hang", f"It took more than {seconds} s.") if self.is_working else None
        failure = self.end() or late
        return Ending(failure) if failure else self._endings[self.hands[0]]

    def _start(self, send: Callable[[Hand, Seat], Any]) -> None:
        listening = {0: self.hands[0].actor.listen.remote()}
        while not finished(listening, POLL_SECONDS) and not self._watch.sees_trouble():
            pass
        if not (address := results_by(listening, 0).get(0)):
            failure = Failure("hang", "Rank 0 could not open a meeting place.", in_collective=True)
            self._endings[self.hands[0]] = Ending(failure)
        else:
            for rank, hand in enumerate(self.hands):
                self._working[hand] = send(hand, Seat(self.generation, self._layout, rank, address))

    def ask_to(self, what: str) -> None:
        """`stop` or `pause`. One rank passes it on to all."""
        self.hands[0].actor.signal.remote(self.generation, what)

    @property
    def is_working(self) -> bool:
        """False once all ranks have ended, or anything has gone wrong."""
        # Looking at thousands of calls takes a while. The driver gives it a tenth of its time.
        if (started := time.monotonic()) >= self._looks_again_at:
            self._collect(0)
            self._looks_again_at = started + 10 * (time.monotonic() - started)
        failed = any(ending.failure for ending in self._endings.values())
        return bool(self._working) and not failed and not self._watch.sees_trouble()

    def poll(self) -> list[Report]:
        """Rank 0's new reports. A call that is slow is kept for the next time, so none is lost."""
        self._asking = self._asking or self.hands[0].actor.reports.remote(self.generation, 0.25)
        if not finished({0: self._asking}, POLL_SECONDS):
            return []
        call, self._asking = self._asking, None
        reports: list[Report] = results_by({0: call}, 0).get(0, [])
        self._watch.note(reports)
        return reports

    def last_reports(self) -> list[Report]:
        """After `end`."""
        if self.hands[0] not in self._crew.hands:
            return []
        first = self.hands[0].actor
        first.end_reports.remote()
        deadline = time.monotonic() + self._watch.patience
        earlier = results_by({0: self._asking}, deadline).get(0, []) if self._asking else []
        return [
            *earlier,
            *results_by({0: first.reports.remote(self.generation, 0)}, deadline).get(0, []),
        ]

    def end(self) -> Failure | None:
        """Gets every rank out of its groups, dismisses what is lost, and says what went wrong."""
        if len(self._endings) == len(self.hands) and not self._first_error():
            return None
        # All are halted before any is cut. A cut can end a peer's collective with garbage, and
        # that peer must know by then not to use it.
        loss = self._watch.roll_call(lambda actor: actor.signal.remote(self.generation, "halt"))
        error = self._first_error()
        self._working = {h: call for h, call in self._working.items() if h in self._crew.hands}
        for hand in self._working:
            hand.actor.cut.remote(self.generation)
        # After a final error, the ranks are waited for only if they may have steps to hand over.
        is_final = error and error.is_final and not loss and not self._watch.longest_step
        patience = max(RETURN_SECONDS, 2 * self._watch.longest_step)
        self._collect(RETURN_AFTER_AN_ERROR_SECONDS if is_final else patience)
        self._crew.dismiss({*self._working, *self._unusable})
        return loss or error or self._watch.stall()

    def offers(self) -> list[tuple[Hand, Part]]:
        endings = ((hand, self._endings.get(hand)) for hand in self._crew.hands)
        return [(hand, ending.offer) for hand, ending in endings if ending and ending.offer]

    def _first_error(self) -> Failure | None:
        self._collect(0)
        failures = [ending.failure for ending in self._endings.values() if ending.failure]
        return min(failures, key=lambda one: (one.in_collective, one.time), default=None)

    def _collect(self, wait_seconds: float) -> None:
        for hand in finished(self._working, wait_seconds):
            call = self._working.pop(hand)
            self._endings[hand] = Ending(Failure("hang", "A rank was lost.", in_collective=True))
            try:
                self._endings[hand] = ending = ray.get(call)
            except RayTaskError as error:
                self._endings[hand] = Ending(Failure("error", str(error)))
            except RayError:
                self._unusable.add(hand)
            else:
                if ending.failure and ending.failure.cause == "hardware":
                    self._unusable.add(hand)
                    self._endings[hand] = Ending(_blaming(hand, ending.failure))


def _blaming(hand: Hand, failure: Failure) -> Failure:
    detail = f"{failure.detail.rstrip('.')}. It was process {hand.pid} on {hand.node}."
    return replace(failure, detail=detail, nodes=frozenset({hand.node.id}))
