"""This module finds the actors that a dead driver has left, and adopts them or lets them end."""

from collections.abc import Callable
from typing import NamedTuple

from orchestrator.cluster import gpu_request
from orchestrator.cluster.gpu_request import GpuRequest
from orchestrator.cluster.launcher import DetachedLauncher
from orchestrator.cluster.nodes.profiler import HardwareProfiler
from orchestrator.cluster.worker import WorkerStatus
from orchestrator.cluster.worker_group import RunningGeneration, WorkerGroup
from orchestrator.cluster.worker_pool import WorkerHandle, WorkerPool
from orchestrator.common.format import numbered
from orchestrator.controller.ray_cluster import DriverRecord
from orchestrator.controller.records import Adoption
from orchestrator.controller.state import ControllerState
from orchestrator.protocol.worker import Failure


class Takeover(NamedTuple):
    request: GpuRequest
    adoption: Adoption | None = None
    group: WorkerGroup | None = None  # These are the living ranks of the last generation.
    failure: Failure | None = None  # This names its ranks that are gone.
    has_retired: bool = False  # If true, actors have ended instead, and may have saved a step.


def take_over(
    launcher: DetachedLauncher,
    pool: WorkerPool,
    profiler: HardwareProfiler,
    timeout_s: float,
    say: Callable[[str], None],
) -> Takeover:
    """Fills `pool` with the run's living actors. If they cannot go on, it waits for their end."""
    has_actors = bool(launcher.names())
    record: DriverRecord | None = launcher.read_record() if has_actors else None
    actors = launcher.adopt(timeout_s) if record else None
    if not record or not actors:
        if has_actors:
            why = "have stopped waiting for one" if record else "have another config or other code"
            say(f"An earlier driver's workers {why}. They save what they hold, and exit.")
        launcher.retire(timeout_s)
        return Takeover(GpuRequest(launcher), has_retired=has_actors)
    request = GpuRequest(launcher, record.requested_gpus, actors[gpu_request.ROLE])
    profiler.measurements = record.measurements
    workers = pool.adopt(record.pool, actors, timeout_s)
    # A probe cannot be continued, and its ranks may wait forever for one that never got the call.
    pool.kill(h for h, s in workers.items() if s.is_busy and s.generation != record.generation)
    workers = {handle: workers[handle] for handle in pool.handles}
    pids = [status.pid for status in workers.values()]
    adoption = Adoption(record.controller, launcher.epoch, pids, False, 0)
    takeover = Takeover(request, adoption)
    if record.generation is None:
        return takeover
    return _with_ranks(takeover, record.generation, pool, workers, timeout_s)


def _with_ranks(
    takeover: Takeover,
    number: int,
    pool: WorkerPool,
    workers: dict[WorkerHandle, WorkerStatus],
    timeout_s: float,
) -> Takeover:
    """Adds the living ranks of the dead driver's last generation, which has this `number`."""
    adoption = takeover.adoption
    assert adoption and adoption.record.generation
    generation = adoption.record.generation
    by_process = {(handle.node.id, status.pid): handle for handle, status in workers.items()}
    ranks = [by_process.get((worker["node"], worker["pid"])) for worker in generation.workers]
    living = [handle for handle in ranks if handle]
    # The pool takes a node's first workers for the ranks, and the others for spare ones.
    pool.handles = list(dict.fromkeys([*living, *pool.handles]))
    has_begun = [bool(handle and workers[handle].generation == number) for handle in ranks]
    acknowledged = workers[living[0]].acknowledged if has_begun[0] else 0
    running = RunningGeneration(number, living, acknowledged)
    group = WorkerGroup(pool, generation.plan.layout, generation.plan.nodes, timeout_s, running)
    state = ControllerState.from_json(adoption.record.state)
    group.set_patience(state.step_seconds, state.failures_in_a_row)
    failure = None
    if lost := [rank for rank, handle in enumerate(ranks) if not handle]:
        detail = f"The run lost {numbered('rank', lost)} while it had no driver."
        failure = Failure("worker_died", detail)
    adoption = adoption._replace(is_generation_whole=all(has_begun), acknowledged=acknowledged)
    return Takeover(takeover.request, adoption, group, failure)
