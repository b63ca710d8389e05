"""Snapshots in Ray's object store, held by one actor on each node.

A reference dies with the worker that made it. So a holder keeps the arrays themselves, which pins
them in its own node's store.
"""

import socket
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import count
from typing import Any

import ray
from ray.exceptions import ObjectStoreFullError, OutOfDiskError, RayError

from orchestrator.cluster.actors import START_SECONDS, finished, on_node, results_by
from orchestrator.engine.job import Halted, SnapshotRefused
from orchestrator.state.ledger import Moment, Part, Place, Whole

Arrays = list[Any]
STORE_SECONDS = 600
"""How long a holder may take to store a snapshot. Ray waits for room without an error."""
MAKE_ROOM = (
    "Free the node's object store and its disk for spilling, or start the node with a larger "
    "`ray start --object-store-memory`."
)


class Holder:
    def __init__(self) -> None:
        self._kept: dict[str, tuple[Part, Arrays]] = {}

    def __repr__(self) -> str:
        return "Holder of snapshots"

    def pulse(self) -> None:
        return

    def keep(self, parcel: tuple[Part, Arrays], oldest: Moment | None) -> None:
        if oldest:
            self._drop(lambda other: other < oldest)
        self._kept[parcel[0].name] = parcel

    def parts(self) -> list[Part]:
        return [part for part, _ in list(self._kept.values())]

    def read(self, wanted: list[tuple[str, int, Any]]) -> Arrays:
        return [self._kept[part][1][number][slices] for part, number, slices in wanted]

    def keep_only(self, moments: list[Moment]) -> None:
        self._drop(lambda other: other not in moments)

    def discard(self, incomplete: Moment, oldest: Moment | None) -> None:
        self._drop(lambda other: other == incomplete or bool(oldest and other < oldest))

    def _drop(self, unwanted: Callable[[Moment], bool]) -> None:
        for part in self.parts():
            if unwanted(part.moment):
                self._kept.pop(part.name, None)


class Holders:
    """The driver's side."""

    def __init__(self, prefix: str) -> None:
        self._names = (f"{prefix}/snapshots-{number}" for number in count())
        self._actor: Any = ray.remote(max_concurrency=4)(Holder)
        self.actors: dict[str, Any] = {}
        """By node."""
        self._hellos: dict[str, tuple[Any, float]] = {}

    def ensure(self, nodes: Iterable[str]) -> None:
        for node in (node for node in nodes if node not in self.actors):
            self.actors[node] = holder = self._actor.options(
                name=next(self._names), **on_node(node)
            ).remote()
            self._hellos[node] = holder.pulse.remote(), time.monotonic() + START_SECONDS

    def started(self) -> dict[str, Any]:
        """The actors that ought to answer. A process that is still starting is not silent."""
        now = time.monotonic()
        answered = finished({node: call for node, (call, _) in self._hellos.items()})
        self._hellos = {
            node: hello
            for node, hello in self._hellos.items()
            if node not in answered and now < hello[1]
        }
        return {node: actor for node, actor in self.actors.items() if node not in self._hellos}

    def parts(self, patience: float) -> list[tuple[str, Part]]:
        """With the node of each. A holder that is dead or does not answer is given up."""
        calls = {node: actor.parts.remote() for node, actor in self.started().items()}
        answers = results_by(calls, time.monotonic() + patience)
        self.dismiss(calls.keys() - answers.keys())
        return [(node, part) for node, parts in answers.items() for part in parts]

    def keep_only(self, wholes: Iterable[Whole | None], patience: float) -> None:
        moments = [whole.moment for whole in wholes if whole]
        calls = {node: actor.keep_only.remote(moments) for node, actor in self.started().items()}
        results_by(calls, time.monotonic() + patience)

    def dismiss(self, nodes: Collection[str]) -> None:
        for node in self.actors.keys() & set(nodes):
            ray.kill(self.actors.pop(node))


def fetch(
    actors: dict[str, Any], halted: Callable[[], bool], wanted: Sequence[tuple[Place, Any]]
) -> Arrays:
    """With its first two arguments given, a `snapshot.Fetch`."""
    asked = defaultdict(list)
    for place, slices in wanted:
        asked[place.keeper].append((place.part, place.number, slices))
    calls = [actors[node].read.remote(slices) for node, slices in asked.items()]
    while ray.wait(calls, num_returns=len(calls), timeout=0.1)[1]:
        if halted():
            raise Halted
    answers = dict(zip(asked, map(iter, ray.get(calls)), strict=True))
    return [next(answers[place.keeper]) for place, _ in wanted]


class HoldersVault:
    """A worker's side: the holder of its own node, and that of another."""

    def __init__(self, actors: Sequence[Any]) -> None:
        self._actors = actors
        self._calls: list[Any] = []
        self._moment: Moment | None = None
        self._error: RayError | None = None
        self._deadline = 0.0

    def keep(self, part: Part, arrays: Arrays, oldest: Moment | None) -> None:
        previous, self._moment = self._moment, part.moment
        if previous not in (None, part.moment, oldest):
            # Some rank could not store the previous snapshot, and its parts may fill the store.
            calls = [actor.discard.remote(previous, oldest) for actor in self._actors]
            ray.wait(calls, num_returns=len(calls), timeout=START_SECONDS)
        try:
            parcel = ray.put((part, arrays))
        except RayError as error:
            raise _refusal(error) from error
        self._calls += [actor.keep.remote(parcel, oldest) for actor in self._actors]
        self._deadline = time.monotonic() + STORE_SECONDS

    def is_busy(self, wait_seconds: float = 0) -> bool:
        """A hand-over waits, and gets no error: the driver then asks the holders what arrived."""
        if self._calls:
            done, self._calls = ray.wait(
                self._calls, num_returns=len(self._calls), timeout=wait_seconds
            )
            try:
                ray.get(done)
            except RayError as error:
                self._error = error
        if wait_seconds:
            return bool(self._calls)
        if self._calls and time.monotonic() > self._deadline:
            raise SnapshotRefused(
                f"a holder has not stored the snapshot from {socket.gethostname()} within "
                f"{STORE_SECONDS:g} s, so its object store may be full. {MAKE_ROOM}"
            )
        if self._error and not self._calls:
            failure, self._error = self._error, None
            raise _refusal(failure)
        return bool(self._calls)


def _refusal(error: RayError) -> SnapshotRefused:
    name, host = type(error).__name__, socket.gethostname()
    if isinstance(error, ObjectStoreFullError | OutOfDiskError):
        return SnapshotRefused(
            f"Ray's object store has no room for the snapshot from {host} ({name}). {MAKE_ROOM}"
        )
    return SnapshotRefused(
        f"a holder did not store the snapshot from {host} ({name}). Look for the cause in the "
        "logs of the run's snapshots-N actors. The next plan replaces a holder that has died."
    )
