"""Measures the recovery of a large state: `python -m benchmarks.recovery_large`.

A Llama with 2 GB of weights and optimizer state trains under `zero3`, on 2 nodes of 2 workers. The
time runs from a worker's SIGKILL until the other three hold the whole state under their new layout.
It is compared with copying the killed rank's quarter once, on the same cluster: from the object
store of one node into newly allocated memory of a process on the other node. It needs about 7
times the state's size in memory.
"""

import argparse
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import ray

from benchmarks import contenders
from benchmarks.contenders import POLL_SECONDS, WORKERS, Contender
from benchmarks.harness import print_table
from orchestrator.cluster.actors import on_node
from orchestrator.state.snapshot import BATCH_BYTES
from tests.support.drivers import attached, events, wait_until

HIDDEN, INTERMEDIATE = 1024, 2816
LAYER_BYTES = 12 * (4 * HIDDEN**2 + 3 * HIDDEN * INTERMEDIATE)
COPIES = 3


class Copier:
    def put(self, size: int) -> list[Any]:
        sizes = (min(BATCH_BYTES, size - at) for at in range(0, size, BATCH_BYTES))
        return [ray.put(np.ones(part, np.uint8)) for part in sizes]

    def seconds_to_copy(self, parts: list[Any]) -> float:
        started = time.perf_counter()
        self._copies = [array.copy() for array in ray.get(parts)]
        seconds, self._copies = time.perf_counter() - started, []
        return seconds


def seconds_to_copy(nodes: list[str], size: int) -> tuple[float, float]:
    """Returns the time of a copy from the other node, and of one from the node's own store."""
    source, target = (ray.remote(Copier).options(**on_node(node)).remote() for node in nodes)
    times = []
    for _ in range(COPIES):
        parts = ray.get(source.put.remote(size))
        times.append([ray.get(target.seconds_to_copy.remote(parts)) for _ in range(2)])
    remote, local = map(median, zip(*times, strict=True))
    return remote, local


def seconds_to_recover(run: Contender, rank: int) -> tuple[float, float]:
    """Returns the time until the state is restored, and the usual time of a step."""
    run.wait_for_all_workers(steps=3)
    step_seconds = median(line["step_seconds"] for line in run.lines()[-3:])
    time.sleep(step_seconds * 3 / 4)  # A layout's first two snapshots follow steps 1 and 3.
    killed_at = run.kill_worker(rank)

    def restores() -> list[Any]:
        return [event for event in events(run.folder, "restore") if event["time"] > killed_at]

    restored = wait_until(restores, "the recovery", pause=POLL_SECONDS)[0]
    assert restored["source"] == "memory", restored
    wait_until(lambda: run.lines()[-1]["gpus"] < WORKERS, "a step", pause=POLL_SECONDS)
    return restored["time"] - killed_at, step_seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gb", type=float, default=2)
    parser.add_argument("--kills", type=int, default=1)
    args = parser.parse_args()
    layers = max(round(args.gb * 1e9 / LAYER_BYTES), 1)
    sizes = {"hidden_size": HIDDEN, "intermediate_size": INTERMEDIATE, "num_hidden_layers": layers}
    keys = [f"model.architecture.{name}={size}" for name, size in sizes.items()]
    keys += ["strategy=zero3", "train.global_batch=4", "data.seq_len=16"]
    with tempfile.TemporaryDirectory() as folder, contenders.two_nodes() as cluster:
        run = Contender.ours(Path(folder, "run"), *keys)
        with run.training(cluster):
            found = [seconds_to_recover(run, kill + 1) for kill in range(args.kills)]
        nodes = list({worker["node"] for worker in events(run.folder, "plan")[0]["workers"]})
        with attached(cluster):
            remote, local = seconds_to_copy(nodes, layers * LAYER_BYTES // WORKERS)
    recovery, step = map(median, zip(*found, strict=True))
    rows = [
        ["Recovery", ", ".join(f"{seconds:.2f}" for seconds, _ in found), ""],
        ["The lost part, from the other node", f"{remote:.2f}", f"{recovery / remote:.1f}"],
        ["The lost part, from the node's own store", f"{local:.2f}", f"{recovery / local:.1f}"],
        ["A training step", f"{step:.2f}", ""],
    ]
    title = f"Recovering a state of {layers * LAYER_BYTES / 1e9:.1f} GB"
    print_table(title, ["", "Seconds", "The recovery as a multiple of it"], rows)


if __name__ == "__main__":
    main()
