"""The host memory that snapshots and background checkpoints take on each node."""

from collections import Counter
from typing import NamedTuple

from orchestrator.config.words import in_bytes
from orchestrator.planner.estimate import Estimate
from orchestrator.planner.hardware import GIB, Node
from orchestrator.planner.memory import MASTER, MOMENTS


class SnapshotMemory(NamedTuple):
    """Bytes on one node."""

    node: Node
    store: float
    """In Ray's object store: two snapshots, of this node's share and of the previous node's."""
    staging: float
    """In the workers: the copies of this node's share that are made before it is sent or saved."""


def snapshot_memory(estimate: Estimate) -> list[SnapshotMemory]:
    layout, model = estimate.layout, estimate.work.model
    trained = [
        sum(model.layers[layer] for layer in layout.layers_on(pp)) * model.trained_inside
        for pp in range(layout.pp)
    ]
    outside = model.trained - sum(trained)
    for end in (0, -1):  # The first stage saves the embedding, and the last one saves the head.
        trained[end] += outside / 2
    stage_size = layout.gpus // layout.pp
    ranks = Counter((node.id, rank // stage_size) for rank, node in enumerate(estimate.nodes))
    nodes = {node.id: node for node in estimate.nodes}
    shares = dict.fromkeys(nodes, 0.0)
    for (node_id, pp), count in ranks.items():
        shares[node_id] += (MASTER + MOMENTS) * trained[pp] * count / stage_size
    own = list(shares.values())
    previous = own[-1:] + own[:-1] if len(own) > 1 else [0.0]
    # State that is on the host already is staged only for checkpoints.
    copies = 1 if estimate.pool.floor.virtual or layout.offload != "none" else 2
    return [
        SnapshotMemory(node, 2 * (share + neighbours), copies * share)
        for node, share, neighbours in zip(nodes.values(), own, previous, strict=True)
    ]


def snapshots_problem(estimate: Estimate, needs: list[SnapshotMemory]) -> str | None:
    """Says why snapshots do not fit, and what would make them fit. Returns None if they do."""
    if estimate.layout.offload == "disk":
        return "the state is offloaded to disk. Use more nodes, or nodes with more host memory."
    tightest = min(needs, key=lambda need: need.node.host_memory - need.store - need.staging)
    spare = max(tightest.node.host_memory - estimate.host_memory, 0)
    if tightest.store + tightest.staging > spare:
        return (
            f"they take {in_bytes(tightest.store + tightest.staging)} of a node's host memory, "
            f"and it has {in_bytes(spare)} to spare. Use more nodes, or nodes with more host "
            "memory."
        )
    tightest = min(needs, key=lambda need: need.node.object_store - need.store)
    if tightest.store > tightest.node.object_store:
        enough = (int(1.1 * max(need.store for need in needs) / GIB) + 1) * GIB
        return (
            f"they take {in_bytes(tightest.store)} of a node's Ray object store, which has "
            f"{in_bytes(tightest.node.object_store)}. By default it gets 30% of the host's memory, "
            f"and at most 200 GB. Start each node with `ray start --object-store-memory={enough}` "
            "and a /dev/shm of that size, or use more nodes."
        )
    return None
