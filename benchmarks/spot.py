"""Replays a trace of spot nodes beside Ray Train: `python -m benchmarks.spot TRACE.csv`.

The trace is scaled down to four nodes of one worker, and sped up so that one node is lost each
minute on average. Each contender has its own cluster, and the clock starts at its first step.
Goodput is the time spent on steps that were kept, divided by the wall time.
"""

import argparse
import math
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import Any

from transformers import LlamaConfig

from benchmarks import ray_train_peer
from benchmarks.harness import print_table
from benchmarks.spot_trace import Change, read_trace, scaled_down
from orchestrator.cluster.embedded import EmbeddedCluster
from tests.support.drivers import curve, lines_of, wait_until

NODES, SECONDS_BETWEEN_FAULTS = 4, 60


@contextmanager
def training(words: list[str], folder: Path, nodes: int) -> Iterator[tuple[Any, list[str]]]:
    """Starts a run, and yields the cluster and its nodes once the first step is finished."""
    with EmbeddedCluster() as cluster, folder.with_suffix(".log").open("w") as log:
        living = [cluster.add_node(1) for _ in range(nodes)]
        env = os.environ | cluster.environment | {"RAY_ADDRESS": cluster.address}
        with subprocess.Popen(words, env=env, stdout=log, stderr=log) as process:
            try:
                wait_until(lambda: lines_of(folder / "metrics.jsonl"), "the first step")
                yield cluster, living
            finally:
                process.kill()


def replay(words: list[str], folder: Path, changes: list[Change]) -> list[Any]:
    draw = random.Random(0)
    with training(words, folder, changes[0].nodes) as (cluster, living):
        began = time.time()
        for change in changes[1:-1]:
            time.sleep(max(began + change.seconds - time.time(), 0))
            while len(living) > change.nodes:
                cluster.kill_node(living.pop(draw.randrange(len(living))))
            living += [cluster.add_node(1) for _ in range(change.nodes - len(living))]
        time.sleep(max(began + changes[-1].seconds - time.time(), 0))
        wall = time.time() - began
    made = [line for line in lines_of(folder / "metrics.jsonl") if 0 < line["time"] - began <= wall]
    kept = [line for line in curve(folder) if 0 < line["time"] - began <= wall]
    good, busy = (sum(line["step_seconds"] for line in lines) for lines in (kept, made))
    saving = sum(line.get("save_seconds", 0) for line in made)
    lost = f"{wall - good:.0f}", f"{busy - good:.0f}", f"{saving:.0f}" if saving else ""
    return [f"{good / wall:.1%}", *lost, f"{len(kept):,}"]


def peer(folder: Path, every: int) -> list[str]:
    LlamaConfig(**ray_train_peer.SMALL).save_pretrained(folder)
    return ray_train_peer.command(folder, folder, f"1-{NODES}", 64, every)


def best_interval(folder: Path, nodes: int) -> int:
    """Returns the steps between saves that Young's formula gives for this machine."""
    with training(peer(folder, 5), folder, nodes):
        wait_until(lambda: len(curve(folder)) > 60, "some saves", pause=1)
    save = median(filter(None, (line["save_seconds"] for line in curve(folder))))
    step = median(line["step_seconds"] for line in curve(folder))
    return max(round(math.sqrt(2 * save * SECONDS_BETWEEN_FAULTS) / step), 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--minutes", type=int, default=8)
    args = parser.parse_args()
    changes = scaled_down(read_trace(args.trace), NODES, args.minutes)
    print("Nodes:", ", ".join(f"{nodes} at {seconds:.0f} s" for seconds, nodes in changes[:-1]))

    def rows(root: Path) -> Iterator[list[Any]]:
        keys = ["strategy=zero1", "train.steps=1000000", "checkpoint.every_minutes=0.5"]
        ours = [sys.executable, "-m", "orchestrator", *keys, f"run.dir={root / 'ours'}"]
        yield ["Ours, `zero1`", *replay(ours, root / "ours", changes)]
        every = best_interval(root / "trial", changes[0].nodes)
        theirs = replay(peer(root / "peer", every), root / "peer", changes)
        yield [f"Ray Train, DDP, saving every {every} steps", *theirs]

    header = ["", "Goodput", "Lost, s", "Of that, redone", "Saving", "Steps kept"]
    with tempfile.TemporaryDirectory() as folder:
        print_table(f"{args.minutes} losses in as many minutes", header, rows(Path(folder)))


if __name__ == "__main__":
    main()
