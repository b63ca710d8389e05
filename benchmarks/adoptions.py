"""Checks whether adoptions leak memory, threads or files: `python -m benchmarks.adoptions`.

One run trains on two nodes. Its driver is killed again and again, and the same command adopts the
workers each time. Rank 0, its node's snapshot store and Ray's head process are measured.
"""

import argparse
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any

import psutil

from benchmarks.harness import print_table
from benchmarks.soak import usage
from orchestrator.cluster.embedded import EmbeddedCluster
from tests.support.drivers import Undisturbed, curve, driver, events, lines_of
from tests.support.runs import save_model


def watched_processes(cluster: EmbeddedCluster, plan: dict[str, Any]) -> list[psutil.Process]:
    worker = psutil.Process(plan["workers"][0]["pid"])
    beside = worker.parent().children()
    store = next(p for p in beside if "ray::SnapshotStoreActor" in "".join(p.cmdline()))
    return [worker, store, next(p for p in cluster.processes() if p.name() == "gcs_server")]


def adopt_repeatedly(
    root: Path, cluster: EmbeddedCluster, adoptions: int, waits: list[float]
) -> Iterator[list[Any]]:
    """Yields the table's rows. `waits` gets the seconds from each command to its adoption."""
    calm, folder = Undisturbed.endless(root / "calm", save_model(root / "m"), lr=3e-6), root / "run"
    for _ in range(2):
        cluster.add_node(1)
    env = cluster.environment | {"RAY_ADDRESS": cluster.address}
    keys = [*calm.overrides, "strategy=zero1", "elastic.min_gpus=2", "checkpoint.every_steps=20"]
    for done in range(adoptions + 1):
        started = time.time()
        with driver(folder, *keys, env=env) as run:  # The end of the block kills the driver.
            if done:
                waits.append(run.event("adopted", done)["time"] - started)
            else:
                watched = watched_processes(cluster, run.trains_on(2))
            now = time.time()
            run.until(lambda now=now: curve(folder)[-1]["time"] > now, "a new step")
            if done % 10 == 0 or done in (1, adoptions):
                yield [done, *map(usage, watched)]
            if done == adoptions:
                run.stop_after_more_steps()
    steps = [line["step"] for line in lines_of(folder / "metrics.jsonl")]
    assert steps == list(range(1, len(steps) + 1)), "a step is missing or doubled"
    assert len(events(folder, "plan")) == 1, "an adoption has interrupted the training"
    calm.assert_same(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--adoptions", type=int, default=50)
    header, waits = ["Adoptions", "Rank 0", "A snapshot store", "Ray's head"], list[float]()
    with tempfile.TemporaryDirectory() as folder, EmbeddedCluster() as cluster:
        rows = adopt_repeatedly(Path(folder), cluster, parser.parse_args().adoptions, waits)
        print_table("MiB of memory, threads and open files", header, rows)
    if waits:
        print(f"From the command to the adoption: {median(waits):.1f} s (the median)")


if __name__ == "__main__":
    main()
