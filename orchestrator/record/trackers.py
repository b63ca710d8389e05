"""TensorBoard and Weights & Biases. Each has a thread, so that none can slow or stop a run."""

import importlib.util
import os
import queue
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from orchestrator.config.schema import Config
from orchestrator.config.values import to_tree
from strategies import UserError

CLOSING_SECONDS = 30
PROJECT = "orchestrator"


class Tracker(Protocol):
    def go_on_from(self, step: int) -> None:
        """Later steps will be made again."""

    def log(self, line: dict[str, Any]) -> None: ...

    def close(self) -> None: ...


class TensorBoard:
    def __init__(self, folder: Path) -> None:
        self._folder = folder / "tensorboard"
        self._writer: Any = None

    def go_on_from(self, step: int) -> None:
        """TensorBoard reads the files by name, and drops what a later one purges."""
        from tensorboardX import SummaryWriter

        self.close()
        suffix = f".{time.time_ns()}"
        self._writer = SummaryWriter(
            str(self._folder), purge_step=step + 1, filename_suffix=suffix, flush_secs=5
        )

    def log(self, line: dict[str, Any]) -> None:
        for name in line.keys() - {"step", "time"}:
            self._writer.add_scalar(name, float(line[name]), line["step"], line["time"])

    def close(self) -> None:
        if self._writer:
            self._writer.close()


class Wandb:
    def __init__(self, config: Config, folder: Path, run_id: str, name: str) -> None:
        import wandb

        project = config.log.wandb
        self._run = wandb.init(
            id=run_id,
            resume="allow",
            name=name,
            project=project if isinstance(project, str) else os.getenv("WANDB_PROJECT", PROJECT),
            dir=folder,
            config=to_tree(config),
            reinit="create_new",
            settings=wandb.Settings(silent=True, console="off", x_disable_stats=True),
        )
        # Its own step may only rise, and would drop the new values of steps that are redone.
        self._run.define_metric("*", step_metric="step")

    def go_on_from(self, step: int) -> None:
        return

    def log(self, line: dict[str, Any]) -> None:
        self._run.log({name: value for name, value in line.items() if name != "time"})

    def close(self) -> None:
        self._run.finish()


def check_installed(config: Config) -> None:
    if config.log.wandb and not importlib.util.find_spec("wandb"):
        raise UserError("log.wandb needs wandb. Install it with: pip install wandb")


class Trackers:
    def __init__(
        self, config: Config, folder: Path, run_id: str, name: str, failed: Callable[[str], None]
    ) -> None:
        makers: dict[str, Callable[[], Tracker]] = {}
        if config.log.tensorboard:
            makers["TensorBoard"] = partial(TensorBoard, folder)
        if config.log.wandb:
            makers["W&B"] = partial(Wandb, config, folder, run_id, name)
        self._failed = failed
        self._queues: dict[str, queue.SimpleQueue[tuple[Any, ...]]] = {
            n: queue.SimpleQueue() for n in makers
        }
        self._threads = [
            threading.Thread(target=self._serve, args=item, daemon=True) for item in makers.items()
        ]
        for thread in self._threads:
            thread.start()

    def tell(self, method: str, *args: Any) -> None:
        for calls in list(self._queues.values()):
            calls.put((method, *args))

    def close(self) -> None:
        self.tell("close")
        for thread in self._threads:
            thread.join(CLOSING_SECONDS)

    def _serve(self, title: str, make: Callable[[], Tracker]) -> None:
        try:
            tracker, method = make(), None
            while method != "close":
                method, *args = self._queues[title].get()
                getattr(tracker, method)(*args)
        except Exception as error:
            del self._queues[title]
            self._failed(f"{title} failed, and the run goes on without it: {error}")
