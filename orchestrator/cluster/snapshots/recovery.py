"""These functions keep the training state safe in the snapshot stores between two generations."""

import time
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from ray.exceptions import RayError

from orchestrator.cluster.actors import finished
from orchestrator.cluster.health import POLL_SECONDS, HealthMonitor
from orchestrator.cluster.nodes.discovery import alive_nodes
from orchestrator.cluster.snapshots.reader import fetch
from orchestrator.cluster.worker_pool import WorkerHandle, WorkerPool
from orchestrator.protocol.errors import GenerationCancelled
from orchestrator.state.snapshot_index import (
    SnapshotChunk,
    SnapshotManifest,
    SnapshotVersion,
    latest_complete,
)


def replica_placement(nodes: Sequence[str]) -> dict[str, list[str]]:
    """Maps each node to the nodes that store its shards: itself, and the next node in a ring."""
    pairs = zip(nodes, [*nodes[1:], *nodes[:1]], strict=True)
    return {node: list(dict.fromkeys([node, following])) for node, following in pairs}


def recover_state(
    pool: WorkerPool,
    live_shards: Sequence[tuple[WorkerHandle, SnapshotChunk]],
    last_logged_step: int,
    timeout_s: float,
) -> SnapshotManifest | None:
    """Returns the newest complete state in the stores or the ranks.

    The stores keep only that state and one older snapshot, in case the newer one proves damaged.
    """
    pool.remove_nodes(pool.stores.actors.keys() - alive_nodes().keys())
    stored = pool.stores.chunks(timeout_s)
    best = latest_complete(stored, last_logged_step, live_shards)
    unstored: dict[WorkerHandle, list[int]] = defaultdict(list)
    if best:
        for location in best.locations.values():
            if isinstance(location.owner, WorkerHandle):
                unstored[location.owner].append(location.shard_index)
    if best and unstored:
        # This frees memory, but keeps a complete snapshot in case the flush fails.
        pool.stores.retain([best, latest_complete(stored, last_logged_step)], timeout_s)
        _flush(pool, unstored, best.version, timeout_s)
        best = latest_complete(pool.stores.chunks(timeout_s), last_logged_step)
    older = [pair for pair in stored if best and pair[1].version.step < best.version.step]
    pool.stores.retain([best, latest_complete(older, last_logged_step)], timeout_s)
    return best


def _flush(
    pool: WorkerPool,
    shards: dict[WorkerHandle, list[int]],
    version: SnapshotVersion,
    timeout_s: float,
) -> None:
    """Copies these shards to the stores. It returns early if a worker or a store is lost."""
    pool.stores.ensure(handle.node.id for handle in shards)
    stores = pool.stores.actors
    replicas = replica_placement(list(stores))
    targets = {node: [stores[other] for other in replicas[node]] for node in stores}
    calls = {h: h.actor.flush_shards.remote(shards[h], targets[h.node.id]) for h in shards}
    health = HealthMonitor(pool, list(shards), timeout_s)
    deadline = time.monotonic() + timeout_s
    while len(finished(calls, POLL_SECONDS)) < len(calls):
        if time.monotonic() > deadline:  # A cut link may hold up the second copy of a shard.
            stored = latest_complete(pool.stores.chunks(timeout_s), version.step)
            if stored and stored.version == version:
                return
            deadline += timeout_s
        if health.has_failure():
            health.check_all(lambda actor: actor.heartbeat.remote())
            return


def save_from_snapshot(
    pool: WorkerPool, manifest: SnapshotManifest, staging_dir: Path, timeout_s: float
) -> bool:
    """Writes a checkpoint from the driver, shard by shard. Returns False if a read fails."""
    from orchestrator.state import checkpoint
    from orchestrator.state.snapshot import Snapshot

    health = HealthMonitor(pool, [], timeout_s)
    snapshot = Snapshot(manifest, partial(fetch, pool.stores.actors, health.has_failure))
    try:
        checkpoint.write_single_process(staging_dir, snapshot.shards())
    except (GenerationCancelled, RayError):
        return False
    return True
