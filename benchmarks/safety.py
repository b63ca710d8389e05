"""What snapshots and checkpoints cost while nothing fails: `python -m benchmarks.safety`.

Two workers on two nodes train under `zero1`. The ways to run take turns on the same processes.
"""

import argparse
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from statistics import mean, median
from typing import Any

from benchmarks.harness import LARGE, llama_job, print_table
from benchmarks.ray_train_peer import SMALL
from orchestrator import load_config
from orchestrator.cluster import rescue
from orchestrator.cluster.crew import Crew
from orchestrator.cluster.embedded import EmbeddedCluster
from orchestrator.cluster.inventory import Inventory
from orchestrator.cluster.orders import Orders
from orchestrator.cluster.team import Team
from orchestrator.config.values import changed
from orchestrator.engine.job import Job, Stepped
from tests.support.drivers import attached
from tests.support.runs import layout

WARM_UP_STEPS, SAVE_EVERY = 3, 3
SHORTEST_SNAPSHOT_SECONDS = 0.003
MODELS: dict[str, tuple[dict[str, Any], int, int]] = {"0.8M": (SMALL, 64, 1), "11M": (LARGE, 64, 4)}
"""With the length of a sequence, and how many times longer a turn is."""
Lines = list[dict[str, Any]]


def train(crew: Crew, job: Job, seconds: float, *, has_host_room: bool) -> Lines:
    """Without room in the host there are no snapshots, and checkpoints block."""
    how = layout(job.model.num_hidden_layers, dp=2, zero=1, micro_batch=8)
    team = Team(crew, how, [hand.node for hand in crew.hands], patience=60)
    holders = crew.holders.actors
    team.train(Orders(job, None, "", has_host_room, None, holders), rescue.vaults(list(holders)))
    lines: Lines = []
    while not lines[WARM_UP_STEPS:] or time.time() < lines[WARM_UP_STEPS]["time"] + seconds:
        assert team.is_working, team.end()
        lines += [report.metrics for report in team.poll() if isinstance(report, Stepped)]
    team.end()
    crew.holders.keep_only([], 60)
    job.shelf.discard_drafts()
    return lines[WARM_UP_STEPS:]


def stalls(lines: Lines) -> dict[int, float]:
    """The time between each step and the next."""
    return {a["step"]: b["time"] - b["step_seconds"] - a["time"] for a, b in pairwise(lines)}


def pace(lines: Lines) -> float:
    return (lines[-1]["time"] - lines[0]["time"]) / (len(lines) - 1)


def cost_of_snapshots(runs: Sequence[Lines]) -> tuple[int, float, float]:
    """Their number, and as shares of the time: their stalls, and how they slow the next step.

    A step that follows a snapshot is held against its two neighbours, as the machine's mood drifts.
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


def snapshots(crew: Crew, turns: int, seconds: float) -> Iterator[list[Any]]:
    for name, (fields, seq_len, longer) in MODELS.items():
        runs: dict[bool, list[Lines]] = {True: [], False: []}
        with llama_job(fields, 16, seq_len, train__steps=10**6) as job:
            for turn in range(turns):
                for room in (True, False) if turn % 2 else (False, True):
                    runs[room].append(train(crew, job, longer * seconds, has_host_room=room))
        count, stalled, slowed = cost_of_snapshots(runs[True])
        ratios = sorted(pace(on) / pace(off) for on, off in zip(*runs.values(), strict=True))
        spread = f"{median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"
        yield [
            name,
            count,
            *(f"{share:.1%}" for share in (stalled, slowed, stalled + slowed)),
            spread,
        ]


def checkpoints(crew: Crew, seconds: float) -> Iterator[list[str]]:
    for name, (fields, seq_len, longer) in MODELS.items():
        with llama_job(fields, 16, seq_len, train__steps=10**6) as job:
            job = replace(job, config=changed(job.config, {"checkpoint.every_steps": SAVE_EVERY}))
            runs = [
                train(crew, job, longer * seconds, has_host_room=room) for room in (True, False)
            ]
        # All the stalls from one save to the next, with any snapshot's.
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
        with attached(cluster), Crew() as crew:
            nodes = Inventory(load_config(), (), list).take().nodes
            crew.holders.ensure(node.id for node in nodes)
            assert not crew.staff(nodes)
            header = ["Parameters", "Snapshots", "Stalls", "Slowing", "In all", "With over without"]
            print_table("Snapshots", header, snapshots(crew, args.turns, args.seconds))
            header = ["Parameters", "Background, ms", "Blocking, ms", "Ratio", "Time a step, ratio"]
            print_table("A checkpoint's stall", header, checkpoints(crew, 2 * args.seconds))


if __name__ == "__main__":
    main()
