"""What leading a run costs the driver, on a simulated cluster: `python -m benchmarks.driver`.

The supervisor, the planner, the ledger of snapshots and the run folder are the real ones. The time
is that of the driver's own thread on a processor. A recovery is from the loss of a node of 8 GPUs
to the next step.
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
from orchestrator.cluster.crew import Crew
from orchestrator.cluster.inventory import Stock
from orchestrator.control.journal import Journal
from orchestrator.control.stop import Stop
from orchestrator.control.supervisor import Supervisor
from orchestrator.control.workload import preview
from orchestrator.engine.job import Job
from orchestrator.engine.model import find_config
from orchestrator.planner.hardware import described_nodes
from orchestrator.record.display import Display
from orchestrator.record.folder import RunFolder
from orchestrator.state.shelf import Shelf
from orchestrator.state.start import Start

SIZES, STEPS = (16, 256, 4096), 12


class _Enough(Exception):
    pass


def measure(workers: int, folder: Path) -> list[float]:
    """Seconds and calls to actors: of a step, and then of a recovery."""
    cluster = ["cluster.gpu=h100", f"cluster.nodes={workers // 8}", "train.precision=bf16"]
    batch = ["data.seq_len=4096", f"train.global_batch={4 * workers}", f"run.dir={folder}"]
    config = load_config(["model=llama3_8b", *cluster, *batch])
    model = find_config(config.model)
    job = Job(config, Start(model, None, 0), folder, 10**6, Shelf(folder, "", 1), frozenset())
    nodes = [replace(n, id=f"{int(n.id) + 1:056x}") for n in described_nodes(config.cluster)]
    world, marks = World({node.id for node in nodes}), []

    class Watched(Journal):
        def stepped(self, metrics: dict[str, Any], steps: int) -> bool:
            is_new = super().stepped(metrics, steps)
            marks.append((time.thread_time() - world.own_seconds, world.calls))
            if len(marks) == STEPS:
                world.kill_node(doomed := self._workers[-1]["node"])
                scout.stock = Stock([node for node in nodes if node.id != doomed], 8, {})
            if len(marks) > STEPS and metrics["step"] < STEPS:
                raise _Enough
            return is_new

    scout: Any = SimpleNamespace(stock=Stock(nodes, 8, {}), draining=set(), heard_from=list)
    journal = Watched(RunFolder(folder), Display(quiet=True), job, 0, time.time())
    with world.in_place_of_ray(), suppress(_Enough):
        Supervisor(job, preview(config, model)[0], Crew(), scout, journal, Stop(None)).run()
    journal.finish(STEPS, "stopped")
    calm = [(b - a) / (STEPS - 2) for a, b in zip(marks[1], marks[STEPS - 1], strict=True)]
    return [*calm, *(b - a for a, b in zip(marks[STEPS - 1], marks[-1], strict=True))]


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
