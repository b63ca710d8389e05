"""This benchmark measures the driver's CPU time on a simulated cluster.

Run it with `python -m benchmarks.driver`. The controller, the planner, the snapshot index, the
launcher and the run folder are the real ones. Only the driver's main thread is timed, and the calls
of all threads are counted. A recovery lasts from the loss of a node of 8 GPUs until the next step.
"""

import tempfile
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from benchmarks.harness import print_table
from benchmarks.simulated_ray import World
from orchestrator import load_config
from orchestrator.cluster.gpu_request import GpuRequest
from orchestrator.cluster.launcher import DetachedLauncher
from orchestrator.cluster.nodes.discovery import ClusterResources
from orchestrator.cluster.worker_pool import WorkerPool
from orchestrator.commands.setup.workload import preview
from orchestrator.controller.clock import Clock
from orchestrator.controller.event_log import EventLog
from orchestrator.controller.events import Event
from orchestrator.controller.from_folder import initial_state
from orchestrator.controller.loop import TrainController
from orchestrator.controller.ray_cluster import RayCluster
from orchestrator.controller.stop import StopSignal
from orchestrator.controller.telemetry import Telemetry
from orchestrator.model.loading import find_config
from orchestrator.planner.hardware import described_nodes
from orchestrator.protocol.reports import StepFinished
from orchestrator.protocol.spec import TrainSpec
from orchestrator.record.display import Display
from orchestrator.record.folder import RunFolder
from orchestrator.state.checkpoint_dir import LocalCheckpointDir
from orchestrator.state.initial_weights import InitialWeights

SIZES, STEPS = (16, 256, 4096), 12


class _Recovered(BaseException):
    """This ends the run at once. After an `Exception`, the controller would save first."""


def measure(workers: int, folder: Path) -> list[float]:
    """Returns the CPU seconds and the actor calls of a step, and then those of a recovery."""
    cluster = ["cluster.gpu=h100", f"cluster.nodes={workers // 8}", "train.precision=bf16"]
    batch = ["data.seq_len=4096", f"train.global_batch={4 * workers}", f"run.dir={folder}"]
    config = load_config(["model=llama3_8b", *cluster, *batch])
    model = find_config(config.model)
    spec = TrainSpec(
        config,
        InitialWeights(model, None, 0),
        folder,
        10**6,
        LocalCheckpointDir(folder, "", 1),
        frozenset(),
    )
    nodes = [replace(n, id=f"{int(n.id) + 1:056x}") for n in described_nodes(config.cluster)]
    world, marks = World({node.id for node in nodes}), []

    class TimedController(TrainController):
        def handle(self, event: Event) -> None:
            super().handle(event)
            if not isinstance(event, StepFinished):
                return
            marks.append((time.thread_time() - world.simulation_seconds, world.calls))
            if len(marks) == STEPS:
                assert self.state.plan
                world.kill_node(lost := max(self.state.plan.nodes))
                monitor.resources = ClusterResources([n for n in nodes if n.id != lost], 8, {})
            if len(marks) > STEPS and self.state.step < STEPS:
                raise _Recovered

    monitor: Any = SimpleNamespace(
        resources=ClusterResources(nodes, 8, {}), draining=set(), recovered_nodes=list
    )
    monitor.links = SimpleNamespace(start=len, poll=lambda _: {}, release=list)  # No link is cut.
    profiler: Any = SimpleNamespace(measure_network=lambda *_: False, measurements=None)
    clock, display = Clock(), Display(quiet=True)
    event_log = EventLog(RunFolder(folder), display, spec, time.time(), lambda: 0, Telemetry)
    state = initial_state(spec, 0, clock.now())
    controller = TimedController(spec, state, event_log, StopSignal(None), clock)
    launcher = DetachedLauncher(spec, event_log.folder, "", is_embedded=False)
    with world.in_place_of_ray(), launcher, suppress(_Recovered):
        pool, timeout_s = WorkerPool(launcher=launcher), config.elastic.hang_timeout_s
        ray_cluster = RayCluster(pool, monitor, profiler, timeout_s, GpuRequest(pool.launcher))
        controller.run(ray_cluster, preview(config, model)[0])
    event_log.finish(STEPS, "stopped")
    per_step = [(b - a) / (STEPS - 2) for a, b in zip(marks[1], marks[STEPS - 1], strict=True)]
    return [*per_step, *(b - a for a, b in zip(marks[STEPS - 1], marks[-1], strict=True))]


def main() -> None:
    rows = []
    for workers in SIZES:
        with tempfile.TemporaryDirectory() as folder:
            step, step_calls, recovery, calls = measure(workers, Path(folder))
        rows.append(
            [
                f"{workers:,}",
                f"{step * 1e3:.1f}",
                f"{step / workers * 1e6:.0f}",
                f"{step_calls:,.0f}",
                f"{recovery * 1e3:,.0f}",
                f"{recovery / workers * 1e6:,.0f}",
                f"{calls:,}",
            ]
        )
    header = [
        "Workers",
        "A step, ms",
        "µs a worker",
        "Calls",
        "A recovery, ms",
        "µs a worker",
        "Calls",
    ]
    print_table("The driver's processor time (simulated), with steps of 0.5 s", header, rows)


if __name__ == "__main__":
    main()
