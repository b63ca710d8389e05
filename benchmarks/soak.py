"""Checks whether recoveries leak memory, threads or files: `python -m benchmarks.soak`.

One run trains on three nodes. Its workers on the second and the third node are killed in turn, and
it grows back each time. The driver and the first node's worker and snapshot store are measured.
"""

import argparse
import os
import signal
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from benchmarks.harness import print_table
from orchestrator.cluster.embedded import EmbeddedCluster
from tests.support.drivers import Undisturbed, driver, events
from tests.support.runs import save_model


def usage(process: psutil.Process) -> str:
    """Describes a process's resources. Ray's shared object store is left out of its memory."""
    memory = process.memory_info()
    mib = (memory.rss - memory.shared) / 2**20
    return f"{mib:,.0f}, {process.num_threads()}, {process.num_fds()}"


def soak(root: Path, cluster: EmbeddedCluster, recoveries: int) -> Iterator[list[Any]]:
    calm = Undisturbed.endless(root / "calm", save_model(root / "m"), lr=3e-6)
    nodes = [cluster.add_node(1) for _ in range(3)]
    env = cluster.environment | {"RAY_ADDRESS": cluster.address}
    keys = [*calm.overrides, "strategy=zero1", "checkpoint.every_steps=20"]
    with driver(root / "run", *keys, env=env) as run:
        for done in range(recoveries + 1):
            pids = {worker["node"]: worker["pid"] for worker in run.trains_on(3)["workers"]}
            if not done:
                worker = psutil.Process(pids[nodes[0]])
                beside = worker.parent().children()
                store_actor = next(
                    p for p in beside if "ray::SnapshotStoreActor" in "".join(p.cmdline())
                )
                watched = [psutil.Process(run.process.pid), worker, store_actor]
            if done % 10 == 0:
                yield [done, *map(usage, watched)]
            if done < recoveries:
                os.kill(pids[nodes[1 + done % 2]], signal.SIGKILL)
                run.event("restore", 2 * done + 2)
                run.step(events(run.folder, "restore")[-1]["step"] + 4)
        run.stop_after_more_steps()
    calm.assert_same(root / "run")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recoveries", type=int, default=50)
    header = ["Recoveries", "The driver", "A worker", "A snapshot store"]
    with tempfile.TemporaryDirectory() as folder, EmbeddedCluster() as cluster:
        rows = soak(Path(folder), cluster, parser.parse_args().recoveries)
        print_table("MiB of memory, threads and open files", header, rows)


if __name__ == "__main__":
    main()
