"""One actor on each node stores snapshots of the training state in Ray's object store."""

import socket
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import count
from typing import Any

import ray
from ray.exceptions import ObjectStoreFullError, OutOfDiskError, RayError

from orchestrator.cluster.actors import START_SECONDS, on_node, results_by
from orchestrator.cluster.heartbeats import Heartbeats
from orchestrator.protocol.errors import GenerationCancelled, SnapshotRefused
from orchestrator.state.snapshot_index import (
    ShardLocation,
    SnapshotChunk,
    SnapshotManifest,
    SnapshotVersion,
)

Arrays = list[Any]
Wanted = Sequence[tuple[ShardLocation, Any]]
THREADS, POLL_SECONDS = 4, 0.1
STORE_SECONDS = 600
"""Storing a snapshot times out after this. In a full object store, Ray waits and raises nothing."""
FULL_STORE_REMEDY = (
    "Free the node's object store and its disk for spilling, or start the node with a larger "
    "`ray start --object-store-memory`."
)


class SnapshotStoreActor:
    """This actor stores chunks. A chunk is one rank's part of a snapshot: an array per shard."""

    def __init__(self) -> None:
        # An object reference dies with the worker that created it. So this holds the arrays
        # themselves, which stops Ray from evicting them from this node's object store.
        self._chunks: dict[str, tuple[SnapshotChunk, Arrays]] = {}

    def __repr__(self) -> str:
        return "Snapshot store"

    def heartbeat(self) -> None:
        return

    def put(self, payload: tuple[SnapshotChunk, Arrays], oldest: SnapshotVersion | None) -> None:
        if oldest:
            self._drop(lambda version: version < oldest)
        self._chunks[payload[0].name] = payload

    def chunks(self) -> list[SnapshotChunk]:
        return [chunk for chunk, _ in list(self._chunks.values())]

    def read(self, wanted: list[tuple[str, int, Any]]) -> Arrays:
        """Returns an array for each (chunk name, index of the shard in the chunk, slices)."""
        return [self._chunks[name][1][index][slices] for name, index, slices in wanted]

    def retain(self, versions: list[SnapshotVersion]) -> None:
        self._drop(lambda version: version not in versions)

    def discard(self, incomplete: SnapshotVersion, oldest: SnapshotVersion | None) -> None:
        self._drop(lambda version: version == incomplete or bool(oldest and version < oldest))

    def _drop(self, is_unwanted: Callable[[SnapshotVersion], bool]) -> None:
        for chunk in self.chunks():
            if is_unwanted(chunk.version):
                self._chunks.pop(chunk.name, None)


class SnapshotStores:
    def __init__(self, prefix: str) -> None:
        self._names = (f"{prefix}/snapshots-{number}" for number in count())
        self._actor_class: Any = ray.remote(max_concurrency=THREADS)(SnapshotStoreActor)
        self.actors: dict[str, Any] = {}
        """This maps a node's id to its actor."""
        self._starting: Heartbeats[str] = Heartbeats(START_SECONDS)

    def ensure(self, nodes: Iterable[str]) -> None:
        for node in nodes:
            if node not in self.actors:
                options = self._actor_class.options(name=next(self._names), **on_node(node))
                self.actors[node] = options.remote()
                self._starting.beat({node: self.actors[node]})

    def started(self) -> dict[str, Any]:
        """Returns the actors that should answer by now. An actor that is starting is left out."""
        self._starting.poll()
        starting = self._starting.pending
        return {node: actor for node, actor in self.actors.items() if node not in starting}

    def chunks(self, timeout_s: float) -> list[tuple[str, SnapshotChunk]]:
        """Lists each stored chunk with its node's id. An actor that does not answer is killed."""
        calls = {node: actor.chunks.remote() for node, actor in self.started().items()}
        answers = results_by(calls, time.monotonic() + timeout_s)
        self.kill(calls.keys() - answers.keys())
        return [(node, chunk) for node, chunks in answers.items() for chunk in chunks]

    def retain(self, manifests: Iterable[SnapshotManifest | None], timeout_s: float) -> None:
        versions = [manifest.version for manifest in manifests if manifest]
        calls = {node: actor.retain.remote(versions) for node, actor in self.started().items()}
        results_by(calls, time.monotonic() + timeout_s)

    def kill(self, nodes: Collection[str]) -> None:
        self._starting.forget(nodes)
        for node in self.actors.keys() & set(nodes):
            ray.kill(self.actors.pop(node))


def fetch(actors: dict[str, Any], cancelled: Callable[[], bool], wanted: Wanted) -> Arrays:
    """Reads each wanted (shard, slices) for a `Snapshot`, with one call to each actor."""
    requests = defaultdict(list)
    for location, slices in wanted:
        requests[location.owner].append((location.chunk, location.shard_index, slices))
    calls = [actors[node].read.remote(request) for node, request in requests.items()]
    while ray.wait(calls, num_returns=len(calls), timeout=POLL_SECONDS)[1]:
        if cancelled():
            raise GenerationCancelled
    answers = dict(zip(requests, map(iter, ray.get(calls)), strict=True))
    return [next(answers[location.owner]) for location, _ in wanted]


class RaySnapshotSink:
    """A worker sends its chunks through this class, to its own node's store and to another one."""

    def __init__(self, actors: Sequence[Any]) -> None:
        self._actors = actors
        self._calls: list[Any] = []
        self._version: SnapshotVersion | None = None
        self._error: RayError | None = None
        self._deadline = 0.0

    def put(self, chunk: SnapshotChunk, arrays: Arrays, oldest: SnapshotVersion | None) -> None:
        """Starts to store a chunk. The stores may drop the snapshots before `oldest`."""
        previous, self._version = self._version, chunk.version
        if previous not in (None, chunk.version, oldest):
            # Some rank could not store the previous snapshot, and its chunks may fill the store.
            calls = [actor.discard.remote(previous, oldest) for actor in self._actors]
            ray.wait(calls, num_returns=len(calls), timeout=START_SECONDS)
        try:
            payload = ray.put((chunk, arrays))
        except RayError as error:
            raise _as_refused(error) from error
        self._calls += [actor.put.remote(payload, oldest) for actor in self._actors]
        self._deadline = time.monotonic() + STORE_SECONDS

    def is_busy(self, wait_seconds: float = 0) -> bool:
        """Returns whether a chunk is still on its way. Raises `SnapshotRefused` if one failed.

        With `wait_seconds`, it waits and never raises. That is for a recovery, in which the driver
        asks the stores afterwards which chunks arrived.
        """
        if calls := self._calls:
            done, self._calls = ray.wait(calls, num_returns=len(calls), timeout=wait_seconds)
            try:
                ray.get(done)
            except RayError as error:
                self._error = error
        if wait_seconds:
            return bool(self._calls)
        if self._calls and time.monotonic() > self._deadline:
            raise SnapshotRefused(
                f"a snapshot store has not stored the snapshot from {socket.gethostname()} within "
                f"{STORE_SECONDS:g} s, so Ray's object store may be full. {FULL_STORE_REMEDY}"
            )
        if self._error and not self._calls:
            failure, self._error = self._error, None
            raise _as_refused(failure)
        return bool(self._calls)


def _as_refused(error: RayError) -> SnapshotRefused:
    name, host = type(error).__name__, socket.gethostname()
    if isinstance(error, ObjectStoreFullError | OutOfDiskError):
        problem = f"Ray's object store has no room for the snapshot from {host} ({name})."
        return SnapshotRefused(f"{problem} {FULL_STORE_REMEDY}")
    return SnapshotRefused(
        f"a snapshot store did not store the snapshot from {host} ({name}). Look for the cause in "
        "the logs of the run's snapshots-N actors. The next plan replaces a store that has died."
    )
