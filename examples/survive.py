"""Kills and adds nodes under a run while you watch: `python examples/survive.py`.

It takes about two minutes on 2 cores, and needs no GPU.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from orchestrator.cluster.embedded import EmbeddedCluster

STEPS_BETWEEN_FAULTS, TIMEOUT_SECONDS = 15, 300


def lines(path: Path) -> list[dict]:
    whole_lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return list(map(json.loads, whole_lines))


def train_on(gpus: int, run: subprocess.Popen, folder: Path) -> list[dict]:
    """Waits until the run has made some steps on this many GPUs, and returns its workers."""
    start, deadline = len(lines(folder / "metrics.jsonl")), time.monotonic() + TIMEOUT_SECONDS
    while True:
        steps = [line for line in lines(folder / "metrics.jsonl")[start:] if line["gpus"] == gpus]
        if len(steps) >= STEPS_BETWEEN_FAULTS:
            break
        if run.poll() is not None or time.monotonic() > deadline:
            sys.exit(f"The run made no progress on {gpus} GPUs.")
        time.sleep(0.2)
    return [event for event in lines(folder / "events.jsonl") if "workers" in event][-1]["workers"]


def announce(text: str) -> None:
    print(f"\n>>> {text}\n", flush=True)


def main(folder: Path, cluster: EmbeddedCluster) -> None:
    announce(
        "A run with no end starts on 2 nodes. It is stopped after three changes to its cluster."
    )
    first, _ = cluster.add_node(2), cluster.add_node(2)
    overrides = ["strategy=dp_pp", "strategy.zero=1", "train.steps=100000", f"run.dir={folder}"]
    run = subprocess.Popen(
        [sys.executable, "-m", "orchestrator", *overrides, "elastic.hang_timeout_s=8"],
        env=os.environ | cluster.environment | {"RAY_ADDRESS": cluster.address},
    )
    try:
        train_on(4, run, folder)
        announce("A node loses power, and half of the model's state with it.")
        cluster.kill_node(first)
        train_on(2, run, folder)
        announce("A node with one GPU joins. Training goes on while its worker warms up.")
        cluster.add_node(1)
        workers = train_on(3, run, folder)
        announce("A worker freezes.")
        os.kill(workers[0]["pid"], signal.SIGSTOP)
        train_on(2, run, folder)
        announce("That is all.")
    finally:
        run.terminate()
        run.wait()
    made = [line["step"] for line in lines(folder / "metrics.jsonl")]
    print(f"\nOf {max(made)} steps, {len(made) - max(made)} had to be redone.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, EmbeddedCluster() as embedded:
        main(Path(scratch, "run"), embedded)
