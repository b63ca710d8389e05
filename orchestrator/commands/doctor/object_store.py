"""This module checks Ray's object store on each node, and a transfer to the next node."""

from orchestrator.cluster.diagnostic_pool import Call, DiagnosticPool, reason_for
from orchestrator.cluster.object_store_probe import Stored, get_object, put_object
from orchestrator.commands.doctor.diagnosis import Check, location_of
from orchestrator.common.format import format_bytes, pluralize
from orchestrator.planner.hardware import Node

OBJECT_BYTES, VIRTUAL_OBJECT_BYTES = 256 * 2**20, 16 * 2**20
REMEDY = (
    "A run would have no snapshots, and a failure would cost the steps since the last checkpoint. "
    "Check `ray memory`, and that the nodes reach each other's object manager ports."
)


def check_object_store(pool: DiagnosticPool) -> Check:
    check = Check("object_store")
    first = {node: workers[:1] for node, workers in pool.by_node().items()}
    puts = {
        node: Call(workers, put_object, (VIRTUAL_OBJECT_BYTES if node.virtual else OBJECT_BYTES,))
        for node, workers in first.items()
    }
    stored: dict[Node, Stored] = {}
    for node, result in pool.run(puts).items():
        if result.failure:
            message = f"The store of {node} cannot store an object. {reason_for(result.failure)}"
            check.report(message, REMEDY, node)
        else:
            stored[node] = result.result
            judge_size(check, node, result.result)

    ring = list(stored)
    sources = dict(zip(ring, [*ring[1:], *ring[:1]], strict=True))
    gets = pool.run({n: Call(first[n], get_object, (stored[s],)) for n, s in sources.items()})
    for node, result in gets.items():
        if result.failure:
            message = f"The {node} cannot get an object from {sources[node]}."
            check.report(f"{message} {reason_for(result.failure)}", REMEDY, node)
        row = {
            "store_gib": stored[node].store_bytes / 2**30,
            "shm_gib": stored[node].shm_bytes / 2**30,
            "put_gb_s": stored[node].bytes_per_second / 1e9,
            # Within one node a get copies nothing, so it has no speed.
            "get_gb_s": result.result / 1e9 if result.result and len(ring) > 1 else None,
            "result": "failed" if any(p.node == node.id for p in check.problems) else "ok",
        }
        check.measurements.append(location_of(node) | row)
    passed = sum(row["result"] == "ok" for row in check.measurements)
    check.summary = f"{passed} of {pluralize(len(first), 'node')} passed for a put and a get."
    return check


def judge_size(check: Check, node: Node, stored: Stored) -> None:
    store, shm = format_bytes(stored.store_bytes), format_bytes(stored.shm_bytes)
    if stored.shm_bytes < stored.store_bytes:
        check.report(
            f"The /dev/shm of {node} has {shm}, so its object store of {store} is on a disk.",
            "Snapshots would be slow, and NCCL needs /dev/shm too. Start the container with a "
            "larger --shm-size, or mount an emptyDir with `medium: Memory` there.",
            node,
            is_problem=not node.virtual,
        )
    if not node.virtual and stored.store_bytes < node.gpus * node.gpu_memory:
        check.report(
            f"The object store of {node} has {store}, which is less than its GPUs' memory.",
            "A large model's snapshots may not fit, which `plan` would say. In that case, start "
            "Ray with a larger --object-store-memory.",
            node,
            is_problem=False,
        )
