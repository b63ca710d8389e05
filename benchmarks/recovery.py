"""Measures what a killed worker costs, beside Ray Train: `python -m benchmarks.recovery`.

All train the `tiny` Llama on 4 workers, on one cluster of 2 nodes, one after the other. The time
runs from the SIGKILL to the end of the first step that had not been finished before it.

torchft listens on every interface, so it takes part only in a network namespace without others:

    unshare --map-root-user --net sh -c 'ip link set lo up && python -m benchmarks.recovery'
"""

import argparse
import random
import tempfile
import time
from pathlib import Path
from statistics import median

from benchmarks import contenders
from benchmarks.contenders import POLL_SECONDS, TITLES, WORKERS, Contender
from benchmarks.harness import print_table
from tests.support.drivers import events, wait_until

CALM_SECONDS = 2
SAVE_EVERY = 1
"""Ray Train saves after every step. That slows its steps, which this benchmark does not count."""


def cost_of_killing(run: Contender, rank: int) -> float:
    run.wait_for_all_workers(steps=3)
    time.sleep(CALM_SECONDS * (1 + random.random()))  # The kill may fall anywhere between saves.
    killed_at = run.kill_worker(rank)
    time.sleep(POLL_SECONDS)
    # A step that was almost finished may still end, with the work of the killed rank in it.
    on_all = [line for line in run.lines() if line["gpus"] == WORKERS]
    reached = max(line["step"] for line in on_all if line["time"] < killed_at + 0.1)

    def new_work() -> list[float]:
        return [line["time"] for line in run.lines() if line["step"] > reached]

    return wait_until(new_work, "new work", pause=POLL_SECONDS)[0] - killed_at


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=3)
    contenders.add_choice(parser)
    args, found = parser.parse_args(), {}
    with tempfile.TemporaryDirectory() as root, contenders.two_nodes() as cluster:
        for name in contenders.that_can_run(args.only):
            run = Contender.named(name, Path(root), SAVE_EVERY)
            with run.training(cluster):
                found[name] = [cost_of_killing(run, kill) for kill in range(args.kills)]
            print(f"{TITLES[name]}: {median(found[name]):.2f} s", flush=True)
            assert all(event["source"] == "memory" for event in events(run.folder, "restore"))
    peers = [name for name in ("checkpoints", "torchft") if name in found]
    rows = [
        [TITLES[name], f"{median(costs):.2f}", ", ".join(f"{cost:.2f}" for cost in costs)]
        + [f"{median(found[peer]) / median(costs):.1f}" for peer in peers]
        for name, costs in found.items()
    ]
    header = ["", "Median, s", "Each", *(f"Times as fast as with {peer}" for peer in peers)]
    print_table("From a SIGKILL to new work", header, rows)


if __name__ == "__main__":
    main()
