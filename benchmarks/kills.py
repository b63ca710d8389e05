"""Kills a worker each minute, and counts the steps that are kept: `python -m benchmarks.kills`.

Each contender trains the `tiny` Llama on 4 workers, on its own cluster of 2 nodes. The share is the
number of steps that were kept, divided by the number that an undisturbed run would have made. A
shared machine's speed drifts, so the undisturbed rate is measured in the last seconds of every
minute, when all workers are back. That would hide a lasting slowdown, so the table also has the
rate before the first kill, which the best of the later rates should reach.
"""

import argparse
import math
import random
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

from benchmarks import contenders
from benchmarks.contenders import SECONDS_BETWEEN_FAULTS, TITLES, WORKERS, Contender
from benchmarks.harness import print_table

SETTLING_STEPS, CALM_SECONDS = 30, 20
Period = tuple[float, float]


def kill_each_minute(run: Contender, minutes: int) -> list[float]:
    """Kills a worker early in each minute. Returns the start of each minute, and the last's end."""
    draw, began = random.Random(0), time.time()
    marks = [began + minute * SECONDS_BETWEEN_FAULTS for minute in range(minutes + 1)]
    for minute, mark in enumerate(marks[:-1]):
        time.sleep(max(mark + draw.uniform(1, 5) - time.time(), 0))
        run.kill_worker(minute)
    time.sleep(marks[-1] - time.time())
    return marks


def steps_per_second(run: Contender, period: Period) -> float:
    """Counts the steps that were made, because the next kill may undo the last ones."""
    made, _ = run.steps_between(*period)
    return len(made) / (period[1] - period[0])


def is_whole(run: Contender, period: Period) -> bool:
    """Returns whether all workers were training when the period began, and until its end."""
    made, _ = run.steps_between(period[0] - 1, period[1])
    return bool(made) and made[0]["time"] < period[0] and {m["gpus"] for m in made} == {WORKERS}


def measure(name: str, root: Path, minutes: int) -> list[Any]:
    with contenders.two_nodes() as cluster:
        every = contenders.best_interval(root, cluster, WORKERS) if name == "checkpoints" else 0
        run = Contender.named(name, root, every)
        with run.training(cluster):
            run.wait_for_all_workers(SETTLING_STEPS)
            time.sleep(CALM_SECONDS)
            marks = kill_each_minute(run, minutes)
    before = marks[0] - CALM_SECONDS, marks[0]
    reached = max(line["step"] for line in run.steps_between(*before)[0])
    steps = [run.steps_between(*minute) for minute in pairwise(marks)]
    kept = [sum(line["step"] > reached for line in lines) for _, lines in steps]
    redone = sum(len(made) for made, _ in steps) - sum(kept)
    calm = [(end - CALM_SECONDS, end) for end in marks[1:]]
    # A minute whose recovery was late has too low a rate, which raises that contender's share.
    late = sum(not is_whole(run, period) for period in calm)
    rates = [steps_per_second(run, period) for period in calm]
    expected = [rate * SECONDS_BETWEEN_FAULTS for rate in rates]
    share = sum(kept) / sum(expected)
    residuals = (k - share * e for k, e in zip(kept, expected, strict=True))
    error = math.hypot(*residuals) / sum(expected)
    title = TITLES[name] + (f", saving every {every} steps" if every else "")
    speeds = f"{min(rates):.1f} to {max(rates):.1f}", f"{steps_per_second(run, before):.1f}"
    return [title, f"{share:.1%} ± {error:.1%}", f"{sum(kept):,}", redone, late, *speeds]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=int, default=20)
    contenders.add_choice(parser)
    args = parser.parse_args()
    names = contenders.that_can_run(args.only)
    header = ["", "Share ± standard error", "Steps kept", "Redone", "Late recoveries"]
    header += ["Undisturbed steps/s", "Before the kills"]
    with tempfile.TemporaryDirectory() as folder:
        rows = (measure(name, Path(folder), args.minutes) for name in names)
        print_table(f"A kill a minute for {args.minutes} minutes", header, rows)


if __name__ == "__main__":
    main()
