"""Measures what a killed worker costs, beside Ray Train: `python -m benchmarks.recovery`.

Both train the `tiny` Llama on 4 workers, on one cluster of 2 nodes, one after the other. The time
runs from the SIGKILL to the end of the first step that had not been finished before it.
"""

import argparse
import os
import random
import signal
import subprocess
import tempfile
import time
from pathlib import Path
from statistics import median

from transformers import LlamaConfig

from benchmarks.harness import print_table
from benchmarks.ray_train_peer import SMALL, command
from orchestrator.cluster.embedded import EmbeddedCluster
from tests.support.drivers import driver, events, lines_of, wait_until

CALM_SECONDS = 6


def cost_of_killing(folder: Path, pid: int) -> float:
    def lines() -> list[dict[str, float]]:
        return lines_of(folder / "metrics.jsonl")

    time.sleep(CALM_SECONDS + 3 * random.random())  # The kill may fall anywhere between two saves.
    killed_at = time.time()
    os.kill(pid, signal.SIGKILL)
    time.sleep(0.3)  # A step that was almost finished may still be reported.
    reached = max(line["step"] for line in lines() if line["time"] < killed_at + 0.1)

    def first_new() -> list[float]:
        time.sleep(0.1)
        return [line["time"] for line in lines() if line["step"] > reached]

    return wait_until(first_new, "new work")[0] - killed_at


def ours(folder: Path, env: dict[str, str], kills: int) -> list[float]:
    costs = []
    with driver(folder, "strategy=zero1", "train.steps=1000000", env=env) as run:
        for kill in range(kills):
            wait_until(
                lambda: [p for p in events(folder, "plan")[-1:] if p["workers"][3:]], "4 GPUs"
            )
            run.step(1)
            workers = events(folder, "plan")[-1]["workers"]
            costs.append(cost_of_killing(folder, workers[kill % 4]["pid"]))
        sources = {event["source"] for event in events(folder, "restore")}
        assert sources == {"memory"}, sources
        run.process.terminate()
        run.ends_with(128 + signal.SIGTERM)
    return costs


def ray_train(folder: Path, env: dict[str, str], kills: int) -> list[float]:
    folder.mkdir()
    LlamaConfig(**SMALL).save_pretrained(folder)
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(
            command(folder, folder, 4, 64, 10), env=os.environ | env, stdout=log, stderr=log
        )
    try:
        wait_until(lambda: lines_of(folder / "metrics.jsonl"), "the first step")
        return [
            cost_of_killing(folder, int((folder / f"pid-{kill % 4}").read_text()))
            for kill in range(kills)
        ]
    finally:
        process.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=5)
    kills = parser.parse_args().kills
    with tempfile.TemporaryDirectory() as folder, EmbeddedCluster() as cluster:
        for _ in range(2):
            cluster.add_node(2)
        env = cluster.environment | {"RAY_ADDRESS": cluster.address}
        found = {
            "Ours, `zero1`": ours(Path(folder, "ours"), env, kills),
            "Ray Train, DDP": ray_train(Path(folder, "peer"), env, kills),
        }
    peer = median(found["Ray Train, DDP"])
    rows = [
        [name, f"{median(s):.1f}", ", ".join(f"{n:.1f}" for n in s), f"{median(s) / peer:.3f}"]
        for name, s in found.items()
    ]
    print_table("From a SIGKILL to new work", ["", "Median, s", "Each", "Of the peer's"], rows)


if __name__ == "__main__":
    main()
