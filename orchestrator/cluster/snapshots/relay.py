"""These functions bring the training state across a cut link. The driver reaches both sides."""

import uuid
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import cycle
from math import prod
from typing import Any

from ray.exceptions import RayError

from orchestrator.cluster.actors import finished
from orchestrator.cluster.health import POLL_SECONDS, HealthMonitor
from orchestrator.cluster.snapshots.reader import fetch
from orchestrator.cluster.snapshots.recovery import replica_placement
from orchestrator.cluster.snapshots.store import RaySnapshotSink
from orchestrator.cluster.worker_pool import WorkerHandle, WorkerPool
from orchestrator.protocol.errors import GenerationCancelled, SnapshotRefused
from orchestrator.state.snapshot_index import (
    ShardLocation,
    ShardMetadata,
    SnapshotChunk,
    latest_complete,
)

Held = Sequence[tuple[Any, SnapshotChunk]]
"""Each chunk is listed with its owner, which is a worker or the id of a store's node."""
ATTEMPTS = 3


def elements_held(held: Held, last_logged_step: int) -> Counter[str]:
    """Counts the elements of the newest complete state that each node has."""
    best, shards = latest_complete(held, last_logged_step), set[tuple[str, ShardMetadata]]()
    for owner, chunk in held:
        if best and chunk.version == best.version:
            shards |= {(_node_of(owner), shard) for shard in chunk.shards}
    elements = Counter[str]()
    for node, shard in shards:
        elements[node] += prod(shard.size)
    return elements


class Relay:
    """This class gives the `near` nodes the shards that only the `far` nodes have."""

    def __init__(
        self, pool: WorkerPool, near: Sequence[str], far: Collection[str], timeout_s: float
    ) -> None:
        self._pool, self._near, self._far, self._timeout_s = pool, near, far, timeout_s

    def run(self, live_shards: Held, last_logged_step: int) -> None:
        """Copies what is missing, and kills the far stores, so that no transfer waits for them."""
        if not self._by_side(live_shards)[1] and self._pool.stores.actors.keys().isdisjoint(
            self._far
        ):
            return
        for _ in range(ATTEMPTS):
            live = [
                (handle, chunk) for handle, chunk in live_shards if handle in self._pool.handles
            ]
            health = HealthMonitor(self._pool, [handle for handle, _ in live], self._timeout_s)
            with suppress(GenerationCancelled, RayError, SnapshotRefused):
                self._flush_far_workers(live, last_logged_step, health)
                self._copy_far_chunks(live, last_logged_step, health)
                break
            health.check_all(lambda actor: actor.heartbeat.remote())  # Another copy may be left.
        self._pool.stores.kill(self._far)

    def _flush_far_workers(self, live: Held, last_logged_step: int, health: HealthMonitor) -> None:
        """Has far workers copy the shards that nobody else has to the store on their own node."""
        stores, (near, far) = self._pool.stores, self._by_side(live)
        best = latest_complete([*stores.chunks(self._timeout_s), *near], last_logged_step, far)
        indices = defaultdict(list)
        for location in best.locations.values() if best else ():
            if isinstance(location.owner, WorkerHandle) and location.owner.node.id in self._far:
                indices[location.owner].append(location.shard_index)
        stores.ensure(handle.node.id for handle in indices)
        calls = {
            handle: handle.actor.flush_shards.remote(wanted, [stores.actors[handle.node.id]])
            for handle, wanted in indices.items()
        }
        while len(finished(calls, POLL_SECONDS)) < len(calls):
            _check(health)

    def _copy_far_chunks(self, live: Held, last_logged_step: int, health: HealthMonitor) -> None:
        """Copies one chunk at a time, which limits the memory that the driver needs."""
        stores = self._pool.stores
        near, far = self._by_side(stores.chunks(self._timeout_s))
        if not (best := latest_complete([*near, *self._by_side(live)[0]], last_logged_step, far)):
            return
        missing = defaultdict[str, dict[ShardMetadata, ShardLocation]](dict)
        for shard, location in best.locations.items():
            if location.owner in self._far:
                missing[location.chunk][shard] = location
        targets = [node for node in self._near if node in stores.actors] or self._near[:2]
        stores.ensure(targets if missing else ())
        chunks = {chunk.name: chunk for _, chunk in far}
        for name, nodes in zip(missing, cycle(replica_placement(targets).values())):
            shards = missing[name]
            wanted = [(shards[shard], tuple(slice(0, n) for n in shard.size)) for shard in shards]
            arrays = list(fetch(stores.actors, health.has_failure, wanted))
            copy = replace(chunks[name], name=uuid.uuid4().hex, shards=tuple(shards))
            sink = RaySnapshotSink([stores.actors[node] for node in nodes])
            sink.put(replace(copy, recent=tuple(best.recent)), arrays, None)
            while sink.is_busy(POLL_SECONDS) and sink.is_busy():  # Only the second call raises.
                _check(health)

    def _by_side(self, held: Held) -> tuple[Held, Held]:
        near = [pair for pair in held if _node_of(pair[0]) not in self._far]
        return near, [pair for pair in held if _node_of(pair[0]) in self._far]


def _check(health: HealthMonitor) -> None:
    if health.has_failure():
        raise GenerationCancelled


def _node_of(owner: WorkerHandle | str) -> str:
    return owner.node.id if isinstance(owner, WorkerHandle) else owner
