"""Replays a trace of spot nodes beside Ray Train: `python -m benchmarks.spot TRACE.csv`.

The trace is scaled down to four nodes of one worker, and sped up so that one node is lost each
minute on average. Each contender has its own cluster, and the clock starts at its first step.
Goodput is the time spent on steps that were kept, divided by the wall time.
"""

import argparse
import random
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.contenders import WORKERS, Contender, best_interval
from benchmarks.harness import print_table
from benchmarks.spot_trace import Change, read_trace, scaled_down
from orchestrator.cluster.embedded import EmbeddedCluster

ELASTIC = f"1-{WORKERS}"


def replay(run: Contender, changes: list[Change]) -> list[Any]:
    draw = random.Random(0)
    with EmbeddedCluster() as cluster:
        living = [cluster.add_node(1) for _ in range(changes[0].nodes)]
        with run.training(cluster):
            began = time.time()
            for change in changes[1:-1]:
                time.sleep(max(began + change.seconds - time.time(), 0))
                while len(living) > change.nodes:
                    cluster.kill_node(living.pop(draw.randrange(len(living))))
                living += [cluster.add_node(1) for _ in range(change.nodes - len(living))]
            time.sleep(max(began + changes[-1].seconds - time.time(), 0))
            wall = time.time() - began
    made, kept = run.steps_between(began, began + wall)
    good, busy = (sum(line["step_seconds"] for line in lines) for lines in (kept, made))
    saving = sum(line.get("save_seconds", 0) for line in made)
    lost = f"{wall - good:.0f}", f"{busy - good:.0f}", f"{saving:.0f}" if saving else ""
    return [f"{good / wall:.1%}", *lost, f"{len(kept):,}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--minutes", type=int, default=8)
    args = parser.parse_args()
    changes = scaled_down(read_trace(args.trace), WORKERS, args.minutes)
    print("Nodes:", ", ".join(f"{nodes} at {seconds:.0f} s" for seconds, nodes in changes[:-1]))

    def rows(root: Path) -> Iterator[list[Any]]:
        ours = Contender.ours(root / "ours", "strategy=zero1", "checkpoint.every_minutes=0.5")
        yield ["Ours, `zero1`", *replay(ours, changes)]
        with EmbeddedCluster() as cluster:
            for _ in range(changes[0].nodes):
                cluster.add_node(1)
            every = best_interval(root, cluster, ELASTIC)
        theirs = replay(Contender.ray_train(root / "peer", ELASTIC, every), changes)
        yield [f"Ray Train, DDP, saving every {every} steps", *theirs]

    header = ["", "Goodput", "Lost, s", "Of that, redone", "Saving", "Steps kept"]
    with tempfile.TemporaryDirectory() as folder:
        print_table(f"{args.minutes} losses in as many minutes", header, rows(Path(folder)))


if __name__ == "__main__":
    main()
