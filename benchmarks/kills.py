"""Kills a worker each minute, and counts the steps that are kept: `python -m benchmarks.kills`.

Each contender trains the `tiny` Llama on 4 workers, on its own cluster of 2 nodes. The same run
trains undisturbed before and after the kills, so that a drift in the machine's speed cancels out.
The share is the rate of kept steps during the kills, divided by the undisturbed rate.
"""

import argparse
import random
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks import contenders
from benchmarks.contenders import SECONDS_BETWEEN_FAULTS, TITLES, WORKERS, Contender
from benchmarks.harness import print_table

SETTLING_STEPS = 30


def undisturbed(run: Contender, seconds: float) -> tuple[float, float]:
    run.wait_for_all_workers(SETTLING_STEPS)
    began = time.time()
    time.sleep(seconds)
    return began, time.time()


def disturbed(run: Contender, minutes: int) -> tuple[float, float]:
    """Kills a worker early in each minute, so that the whole cost of the last kill is counted."""
    draw, began = random.Random(0), time.time()
    for minute in range(minutes):
        at = began + minute * SECONDS_BETWEEN_FAULTS + draw.uniform(1, 10)
        time.sleep(max(at - time.time(), 0))
        run.kill_worker(minute)
    time.sleep(began + minutes * SECONDS_BETWEEN_FAULTS - time.time())
    return began, time.time()


def measure(name: str, root: Path, minutes: int, calm_seconds: float) -> list[Any]:
    with contenders.two_nodes() as cluster:
        every = contenders.best_interval(root, cluster, WORKERS) if name == "checkpoints" else 0
        run = Contender.named(name, root, every)
        with run.training(cluster):
            before, during = undisturbed(run, calm_seconds), disturbed(run, minutes)
            after = undisturbed(run, calm_seconds)
    # The first kill undoes a few undisturbed steps, so all steps that were made count there.
    rates = [len(run.steps_between(*calm)[0]) / (calm[1] - calm[0]) for calm in (before, after)]
    made, kept = run.steps_between(*during)
    reached = max(line["step"] for line in run.steps_between(*before)[0])
    new = sum(line["step"] > reached for line in kept)
    expected = sum(rates) / 2 * (during[1] - during[0])
    title = TITLES[name] + (f", saving every {every} steps" if every else "")
    speeds = " and ".join(f"{rate:.2f}" for rate in rates)
    return [title, f"{new / expected:.1%}", f"{new:,}", f"{expected:,.0f}", len(made) - new, speeds]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=int, default=20)
    parser.add_argument("--calm-seconds", type=float, default=90)
    contenders.add_choice(parser)
    args = parser.parse_args()
    names = contenders.that_can_run(args.only)

    def rows(root: Path) -> Iterator[list[Any]]:
        return (measure(name, root, args.minutes, args.calm_seconds) for name in names)

    header = ["", "Share", "Steps kept", "Undisturbed", "Redone", "Steps/s before and after"]
    with tempfile.TemporaryDirectory() as folder:
        print_table(f"A kill a minute for {args.minutes} minutes", header, rows(Path(folder)))


if __name__ == "__main__":
    main()
