"""Times the start of a run and its steps, beside Ray Train: `python -m benchmarks.start_up`.

Both run as whole programs on one cluster of 2 nodes, in turns. Ours takes its snapshots and writes
its logs. Neither saves a checkpoint.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import transformers

from benchmarks.harness import LARGE, print_table
from benchmarks.ray_train_peer import SMALL, command
from orchestrator.cluster.embedded import EmbeddedCluster
from tests.support.drivers import lines_of, wait_until
from tests.support.runs import random_rows, save_rows

SETTLING_SECONDS = 4


def timed(words: list[str], folder: Path, env: dict[str, str], steps: int) -> tuple[float, float]:
    """Returns the seconds until the first step ends, and the wall time of each later step."""
    folder.mkdir()
    started, metrics = time.time(), folder / "metrics.jsonl"
    with folder.with_suffix(".log").open("w") as log:
        process = subprocess.Popen(words, env=env, stdout=log, stderr=log)
    try:
        wait_until(lambda: lines_of(metrics)[steps:], "the steps", pause=1)
    finally:
        process.kill()
    time.sleep(SETTLING_SECONDS)
    times = [line["time"] for line in lines_of(metrics)]
    return times[0] - started, (times[steps] - times[steps // 4]) / (steps - steps // 4)


def turns(
    root: Path, env: dict[str, str], size: str, workers: int, steps: int, count: int
) -> Iterator[list[tuple[float, float]]]:
    fields, seq_len = (SMALL, 64) if size == "small" else (LARGE, 128)
    transformers.LlamaConfig(**fields).save_pretrained(root / size)
    rows = save_rows(root / f"{size}.jsonl", random_rows([seq_len] * 16))
    keys = [f"model.path={root / size}", f"data.path={rows}", f"data.seq_len={seq_len}"]
    keys += ["strategy=ddp", f"strategy.dp={workers}", "train.steps=100000"]
    for turn in range(count):
        own, peer = root / f"ours-{size}-{turn}", root / f"peer-{size}-{turn}"
        yield [
            timed([sys.executable, "-m", "orchestrator", *keys, f"run.dir={own}"], own, env, steps),
            timed(command(peer, root / size, workers, seq_len, 0), peer, env, steps),
        ]


def row(name: str, found: list[list[tuple[float, float]]], which: int) -> list[str]:
    ours, theirs = ([turn[who][which] for turn in found] for who in (0, 1))
    ratios = [b / a for a, b in zip(ours, theirs, strict=True)]
    spread = f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
    return [name, f"{median(ours):.2f}", f"{median(theirs):.2f}", spread]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--steps", type=int, default=20, help="of the large model; 0 leaves it out")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, EmbeddedCluster() as cluster:
        for _ in range(2):
            cluster.add_node(2)
        env = os.environ | cluster.environment | {"RAY_ADDRESS": cluster.address}
        small = list(turns(Path(folder), env, "small", 4, 1, args.turns))
        rows = [row("Command to first step, 4 workers, small model", small, 0)]
        if args.steps:
            large = list(turns(Path(folder), env, "large", 2, args.steps, args.turns))
            rows.append(row("A step of `ddp`, 2 workers, large model", large, 1))
    header = ["", "Ours, s", "Ray Train, s", "Our speed over its (range)"]
    print_table("Whole programs on Ray", header, rows)


if __name__ == "__main__":
    main()
