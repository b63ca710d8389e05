"""The benchmarks of failures share this code. It runs a trainer, and counts its steps."""

import argparse
import math
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import psutil
from transformers import LlamaConfig

from benchmarks import ray_train_peer
from orchestrator.cluster.embedded import EmbeddedCluster
from tests.support.drivers import curve, events, lines_of, wait_until

WORKERS, SECONDS_BETWEEN_FAULTS = 4, 60
POLL_SECONDS = 0.5  # Reading the logs more often would take the cores from the run.
STOP_SECONDS = 20
TITLES = {
    "zero1": "Ours, `zero1`",
    "ddp": "Ours, `ddp`",
    "checkpoints": "Ray Train, DDP, from checkpoints",
    "torchft": "Ray Train, DDP, with torchft",
}
Line = dict[str, Any]


@dataclass
class Contender:
    """This is a command that trains without an end, and writes `metrics.jsonl` in `folder`."""

    folder: Path
    words: list[str]

    @classmethod
    def ours(cls, folder: Path, *keys: str) -> "Contender":
        endless = ["train.steps=1000000", f"run.dir={folder}"]
        return cls(folder, [sys.executable, "-m", "orchestrator", *keys, *endless])

    @classmethod
    def ray_train(cls, folder: Path, workers: int | str, every: int | str) -> "Contender":
        LlamaConfig(**ray_train_peer.SMALL).save_pretrained(folder)
        return cls(folder, ray_train_peer.command(folder, folder, workers, 64, every))

    @classmethod
    def named(cls, name: str, root: Path, every: int) -> "Contender":
        """Returns a contender of `TITLES`. Without torchft, Ray Train saves every `every` steps."""
        if name in ("zero1", "ddp"):
            return cls.ours(root / name, f"strategy={name}")
        return cls.ray_train(root / name, WORKERS, every if name == "checkpoints" else name)

    @contextmanager
    def training(self, cluster: EmbeddedCluster) -> Iterator[None]:
        """Starts the run, and enters the block once its first step is finished."""
        env = os.environ | cluster.environment | {"RAY_ADDRESS": cluster.address}
        with (
            (log := self.folder.with_suffix(".log")).open("w") as output,
            subprocess.Popen(self.words, env=env, stdout=output, stderr=output) as process,
        ):
            try:
                wait_until(lambda: self.lines() or process.poll() is not None, "the first step")
                assert self.lines(), log.read_text()
                yield
            finally:
                process.terminate()  # Our workers would outlive a driver that is killed.
                with suppress(subprocess.TimeoutExpired):
                    process.wait(STOP_SECONDS)
                process.kill()

    def lines(self) -> list[Line]:
        return lines_of(self.folder / "metrics.jsonl")

    def wait_for_all_workers(self, steps: int = 1) -> None:
        """Waits until the last `steps` steps have run on every worker."""

        def is_whole() -> bool:
            return [line["gpus"] for line in self.lines()[-steps:]] == [WORKERS] * steps

        wait_until(is_whole, f"steps on {WORKERS} workers", pause=POLL_SECONDS)

    def kill_worker(self, number: int) -> float:
        """Sends SIGKILL to one of the ranks that are training, and returns the time."""
        if plans := events(self.folder, "plan"):
            pids = [worker["pid"] for worker in plans[-1]["workers"]]
        else:
            pids = [int(file.read_text()) for file in sorted(self.folder.glob("pid-*"))]
        living = list(filter(psutil.pid_exists, pids))
        os.kill(living[number % len(living)], signal.SIGKILL)
        return time.time()

    def steps_between(self, began: float, ended: float) -> tuple[list[Line], list[Line]]:
        """Returns the steps that were made in this time, and those of them that were kept."""
        made, kept = self.lines(), curve(self.folder)
        return (
            [line for line in made if began < line["time"] <= ended],
            [line for line in kept if began < line["time"] <= ended],
        )


def best_interval(root: Path, cluster: EmbeddedCluster, workers: int | str) -> int:
    """Returns the steps between Ray Train's saves that Young's formula gives for this machine."""
    trial, every = Contender.ray_train(root / "trial", workers, 5), 5
    with trial.training(cluster):
        wait_until(lambda: len(trial.lines()) > 60, "some saves", pause=POLL_SECONDS)
    save = median(line["save_seconds"] for line in trial.lines() if line["step"] % every == 0)
    step = median(line["step_seconds"] for line in trial.lines())
    return max(round(math.sqrt(2 * save * SECONDS_BETWEEN_FAULTS) / step), 1)


@contextmanager
def two_nodes() -> Iterator[EmbeddedCluster]:
    with EmbeddedCluster() as cluster:
        for _ in range(2):
            cluster.add_node(WORKERS // 2)
        yield cluster


def add_choice(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--only", nargs="+", choices=TITLES, default=list(TITLES))


def that_can_run(names: Sequence[str]) -> list[str]:
    if "torchft" in names and (problem := ray_train_peer.why_not_torchft()):
        print(f"Ray Train with torchft is left out: {problem}.")
        return [name for name in names if name != "torchft"]
    return list(names)
