"""One actor on each node stores snapshots of the training state in Ray's object store."""

import socket
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent import futures
from typing import Any

import numpy as np
import ray
from ray.exceptions import ObjectStoreFullError, OutOfDiskError, RayError

from orchestrator.cluster.actors import START_SECONDS, results_by
from orchestrator.cluster.heartbeats import Heartbeats
from orchestrator.cluster.launcher import Launcher
from orchestrator.cluster.lease import LeaseTerms
from orchestrator.cluster.run_actor import RunActor
from orchestrator.cluster.snapshots.orphaned import OrphanedStore
from orchestrator.protocol.errors import SnapshotDamaged, SnapshotRefused
from orchestrator.state.snapshot_checksums import block_checksums, is_intact
from orchestrator.state.snapshot_index import (
    DamagedCopy,
    SnapshotChunk,
    SnapshotManifest,
    SnapshotVersion,
)

Arrays = list[Any]
Checksums = Sequence[Sequence[int]]
THREADS = 4
STORE_SECONDS = 600
"""Storing a snapshot times out after this. In a full object store, Ray waits and raises nothing."""
FULL_STORE_REMEDY = (
    "Free the node's object store and its disk for spilling, or start the node with a larger "
    "`ray start --object-store-memory`."
)


class SnapshotStoreActor(RunActor):
    """This actor stores chunks. A chunk is one rank's part of a snapshot: an array per shard."""

    THREADS = THREADS

    def __init__(self, terms: LeaseTerms | None = None) -> None:
        # An object reference dies with the worker that created it. So this holds the arrays
        # themselves, which stops Ray from evicting them from this node's object store.
        self._chunks: dict[str, tuple[SnapshotChunk, Arrays]] = {}
        self._checksums: dict[str, Checksums] = {}
        self._object_ids: dict[str, bytes] = {}
        self._damaged: set[str] = set()  # These chunks are no longer listed, and no longer read.
        self._unreported_damage: dict[str, tuple[int, str]] = {}
        super().__init__(terms, OrphanedStore(self.chunks, self.read))

    def __repr__(self) -> str:
        return "Snapshot store"

    def heartbeat(self) -> None:
        return

    def put(
        self,
        payload: tuple[SnapshotChunk, Arrays],
        oldest: SnapshotVersion | None,
        checksums: Checksums = (),
        object_id: bytes = b"",
    ) -> None:
        if oldest:
            self._drop(lambda version: version < oldest)
        self._checksums[payload[0].name] = checksums
        self._object_ids[payload[0].name] = object_id
        self._chunks[payload[0].name] = payload

    def chunks(self) -> list[SnapshotChunk]:
        return [
            chunk for chunk, _ in list(self._chunks.values()) if chunk.name not in self._damaged
        ]

    def locate(self, names: set[str]) -> dict[str, tuple[bytes, Checksums]]:
        """Returns what a process on this node needs to read these chunks in place."""
        return {name: (self._object_ids[name], self._checksums[name]) for name in names}

    def read(self, wanted: list[tuple[str, int, Any]]) -> Arrays:
        """Returns an array for each (chunk name, index of the shard in the chunk, slices)."""
        return [self._checked(*request) for request in wanted]

    def _checked(self, name: str, index: int, slices: Any) -> Any:
        chunk, arrays = self._chunks[name]
        if name not in self._damaged and not is_intact(
            arrays[index], self._checksums[name][index], slices
        ):
            self._unreported_damage[name] = chunk.version.step, chunk.shards[index].name
            self._damaged.add(name)
        if name in self._damaged:
            raise SnapshotDamaged(
                f"A copy of the snapshot of step {chunk.version.step} is damaged."
            )
        # Ray would pickle an array that is not contiguous, which copies it twice more.
        return np.asarray(arrays[index][slices], order="C")

    def take_damage(self) -> list[tuple[int, str]]:
        """Returns the step and the tensor of each damaged chunk found since the last call."""
        return [self._unreported_damage.pop(name) for name in list(self._unreported_damage)]

    def retain(self, versions: list[SnapshotVersion]) -> None:
        self._drop(lambda version: version not in versions)

    def discard(self, incomplete: SnapshotVersion, oldest: SnapshotVersion | None) -> None:
        self._drop(lambda version: version == incomplete or bool(oldest and version < oldest))

    def _drop(self, is_unwanted: Callable[[SnapshotVersion], bool]) -> None:
        for chunk, _ in list(self._chunks.values()):
            if is_unwanted(chunk.version):
                self._chunks.pop(chunk.name, None)
                self._checksums.pop(chunk.name, None)
                self._object_ids.pop(chunk.name, None)
                self._damaged.discard(chunk.name)


class SnapshotStores:
    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher
        self.actors: dict[str, Any] = {}
        """This maps a node's id to its actor."""
        self._starting: Heartbeats[str] = Heartbeats(START_SECONDS)

    def ensure(self, nodes: Iterable[str]) -> None:
        for node in nodes:
            if node not in self.actors:
                self.actors[node] = self._launcher.start(SnapshotStoreActor, "snapshots", node)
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

    def take_damage(self, timeout_s: float) -> list[DamagedCopy]:
        """Returns the damaged copies that the stores have found since the last call."""
        calls = {node: actor.take_damage.remote() for node, actor in self.started().items()}
        answers = results_by(calls, time.monotonic() + timeout_s)
        return [DamagedCopy(node, *found) for node in answers for found in answers[node]]

    def retain(self, manifests: Iterable[SnapshotManifest | None], timeout_s: float) -> None:
        versions = [manifest.version for manifest in manifests if manifest]
        calls = {node: actor.retain.remote(versions) for node, actor in self.started().items()}
        results_by(calls, time.monotonic() + timeout_s)

    def kill(self, nodes: Collection[str]) -> None:
        self._starting.forget(nodes)
        for node in self.actors.keys() & set(nodes):
            self._launcher.kill(self.actors.pop(node))


class RaySnapshotSink:
    """A worker sends its chunks through this class, to its own node's store and to another one.

    A thread computes the checksums from the object store's copy, so no step waits for them.
    """

    def __init__(self, actors: Sequence[Any]) -> None:
        self._actors = actors
        self._thread = futures.ThreadPoolExecutor(1, "snapshot-checksums")
        self._unsent: deque[futures.Future[list[Any]]] = deque()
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
        self._unsent.append(self._thread.submit(_send, self._actors, payload, oldest))
        self._deadline = time.monotonic() + STORE_SECONDS

    def is_busy(self, wait_seconds: float = 0) -> bool:
        """Returns whether a chunk is still on its way. Raises `SnapshotRefused` if one failed.

        With `wait_seconds`, it waits and never raises. That is for a recovery, in which the driver
        asks the stores afterwards which chunks arrived.
        """
        futures.wait(self._unsent, wait_seconds)
        while self._unsent and self._unsent[0].done():
            try:
                self._calls += self._unsent.popleft().result()
            except RayError as error:
                self._error = error
        if calls := self._calls:
            done, self._calls = ray.wait(calls, num_returns=len(calls), timeout=wait_seconds)
            try:
                ray.get(done)
            except RayError as error:
                self._error = error
        is_busy = bool(self._unsent or self._calls)
        if wait_seconds:
            return is_busy
        if is_busy and time.monotonic() > self._deadline:
            raise SnapshotRefused(
                f"a snapshot store has not stored the snapshot from {socket.gethostname()} within "
                f"{STORE_SECONDS:g} s, so Ray's object store may be full. {FULL_STORE_REMEDY}"
            )
        if self._error and not is_busy:
            failure, self._error = self._error, None
            raise _as_refused(failure)
        return is_busy


def _send(actors: Sequence[Any], payload: Any, oldest: SnapshotVersion | None) -> list[Any]:
    """Gives every store the same checksums, so that they cover the transfer between nodes too."""
    checksums = [block_checksums(array) for array in ray.get(payload)[1]]
    return [actor.put.remote(payload, oldest, checksums, payload.binary()) for actor in actors]


def _as_refused(error: RayError) -> SnapshotRefused:
    name, host = type(error).__name__, socket.gethostname()
    if isinstance(error, ObjectStoreFullError | OutOfDiskError):
        problem = f"Ray's object store has no room for the snapshot from {host} ({name})."
        return SnapshotRefused(f"{problem} {FULL_STORE_REMEDY}")
    return SnapshotRefused(
        f"a snapshot store did not store the snapshot from {host} ({name}). Look for the cause in "
        "the logs of the run's snapshots-N actors. The next plan replaces a store that has died."
    )
