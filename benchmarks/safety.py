"""Measures what snapshots and checkpoints cost while nothing fails: `python -m benchmarks.safety`.

Two workers on two nodes train under `zero1`. The settings take turns on the same processes.
"""

import argparse
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from statistics import mean, median
from typing import Any

from benchmarks.harness import LARGE, llama_spec, print_table
from benchmarks.ray_train_peer import SMALL
from orchestrator import load_config
from orchestrator.cluster.embedded import EmbeddedCluster
from orchestrator.cluster.nodes.discovery import NodeDiscovery
from orchestrator.cluster.snapshots import recovery
from orchestrator.cluster.worker_group import WorkerGroup
from orchestrator.cluster.worker_pool import WorkerPool
from orchestrator.config.values import with_overrides
from orchestrator.protocol.reports import StepFinished
from orchestrator.protocol.spec import TrainSpec
from orchestrator.protocol.worker import TrainRequest
from tests.support.drivers import attached
from tests.support.runs import layout

WARM_UP_STEPS, SAVE_EVERY = 3, 3
SHORTEST_SNAPSHOT_SECONDS = 0.003
MODELS: dict[str, tuple[dict[str, Any], int, int]] = {"0.8M": (SMALL, 64, 1), "11M": (LARGE, 64, 4)}
"""Each model has its config, its sequence length and a factor for the length of its turns."""
Lines = list[dict[str, Any]]


def train(pool: WorkerPool, spec: TrainSpec, seconds: float, *, snapshots_fit: bool) -> Lines:
    """Trains for `seconds`. Without `snapshots_fit`, there are no snapshots and saves block."""
    how = layout(spec.model.num_hidden_layers, dp=2, zero=1, micro_batch=8)
    group = WorkerGroup(pool, how, [handle.node for handle in pool.handles], timeout_s=60)
    stores = pool.stores.actors
    group.train(
        TrainRequest(spec, None, "", snapshots_fit, None, stores),
        recovery.replica_placement(list(stores)),
    )
    lines: Lines = []
    while not lines[WARM_UP_STEPS:] or time.time() < lines[WARM_UP_STEPS]["time"] + seconds:
        assert group.is_running, group.shutdown()
        lines += [report.metrics for report in group.poll() if isinstance(report, StepFinished)]
    group.shutdown()
    pool.stores.retain([], 60)
    spec.checkpoint_dir.discard_staging_dirs()
    return lines[WARM_UP_STEPS:]


def stalls(lines: Lines) -> dict[int, float]:
    """Returns the idle time between each step and the next."""
    return {a["step"]: b["time"] - b["step_seconds"] - a["time"] for a, b in pairwise(lines)}


def pace(lines: Lines) -> float:
    return (lines[-1]["time"] - lines[0]["time"]) / (len(lines) - 1)


def cost_of_snapshots(runs: Sequence[Lines]) -> tuple[int, float, float]:
    """Returns the number of snapshots, and the shares of the time lost to stalls and slower steps.

    The machine's speed drifts, so a step after a snapshot is compared with its two neighbours.
    """
    stalled, slowed = [], []
    for run in runs:
        gaps, seconds = stalls(run), {line["step"]: line["step_seconds"] for line in run}
        for step in (step for step in gaps if gaps[step] > SHORTEST_SNAPSHOT_SECONDS):
            stalled.append(gaps[step])
            if step + 2 in seconds:
                slowed.append(seconds[step + 1] - (seconds[step] + seconds[step + 2]) / 2)
    total = sum(run[-1]["time"] - run[0]["time"] for run in runs)
    return len(stalled), sum(stalled) / total, len(stalled) * mean(slowed) / total


def snapshots(pool: WorkerPool, turns: int, seconds: float) -> Iterator[list[Any]]:
    for name, (fields, seq_len, longer) in MODELS.items():
        runs: dict[bool, list[Lines]] = {True: [], False: []}
        with llama_spec(fields, 16, seq_len, train__steps=10**6) as spec:
            for turn in range(turns):
                for room in (True, False) if turn % 2 else (False, True):
                    runs[room].append(train(pool, spec, longer * seconds, snapshots_fit=room))
        count, stalled, slowed = cost_of_snapshots(runs[True])
        ratios = sorted(pace(on) / pace(off) for on, off in zip(*runs.values(), strict=True))
        spread = f"{median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"
        yield [
            name,
            count,
            *(f"{share:.1%}" for share in (stalled, slowed, stalled + slowed)),
            spread,
        ]


def checkpoints(pool: WorkerPool, seconds: float) -> Iterator[list[str]]:
    for name, (fields, seq_len, longer) in MODELS.items():
        with llama_spec(fields, 16, seq_len, train__steps=10**6) as spec:
            spec = replace(
                spec, config=with_overrides(spec.config, {"checkpoint.every_steps": SAVE_EVERY})
            )
            runs = [
                train(pool, spec, longer * seconds, snapshots_fit=room) for room in (True, False)
            ]
        # Add up all stalls from one save to the next, including those of snapshots.
        behind, blocking = (
            median(
                sum(gaps[n] for n in range(step, step + SAVE_EVERY))
                for step in gaps
                if step % SAVE_EVERY == 0 and step + SAVE_EVERY - 1 in gaps
            )
            for gaps in map(stalls, runs)
        )
        times = (f"{1000 * stall:.0f}" for stall in (behind, blocking))
        yield [name, *times, f"{behind / blocking:.2f}", f"{pace(runs[0]) / pace(runs[1]):.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=4)
    parser.add_argument("--seconds", type=float, default=6, help="of each turn")
    args = parser.parse_args()
    with EmbeddedCluster() as cluster:
        for _ in range(2):
            cluster.add_node(1)
        with attached(cluster), WorkerPool() as pool:
            nodes = NodeDiscovery(load_config(), (), list).validate().nodes
            pool.stores.ensure(node.id for node in nodes)
            assert not pool.ensure_ready(nodes)
            header = ["Parameters", "Snapshots", "Stalls", "Slowing", "In all", "With over without"]
            print_table("Snapshots", header, snapshots(pool, args.turns, args.seconds))
            header = ["Parameters", "Background, ms", "Blocking, ms", "Ratio", "Time a step, ratio"]
            print_table("A checkpoint's stall", header, checkpoints(pool, 2 * args.seconds))


if __name__ == "__main__":
    main()
