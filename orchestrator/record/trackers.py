"""This module logs metrics to TensorBoard and to Weights & Biases."""

import importlib.util
import os
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from threading import Thread
from typing import Any, Protocol

from orchestrator.config.schema import Config
from orchestrator.config.values import to_tree
from strategies import UserError

CLOSING_SECONDS = 30
PROJECT = "orchestrator"


class Tracker(Protocol):
    def resume_from(self, step: int) -> None:
        """Tells the tracker that the steps after `step` will run again."""

    def log(self, line: dict[str, Any]) -> None: ...

    def close(self) -> None: ...


class TensorBoard:
    def __init__(self, folder: Path) -> None:
        self._folder = folder / "tensorboard"
        self._writer: Any = None

    def resume_from(self, step: int) -> None:
        """Starts a new event file, which makes TensorBoard drop the older values after `step`."""
        from tensorboardX import SummaryWriter

        self.close()
        suffix = f".{time.time_ns()}"
        self._writer = SummaryWriter(
            str(self._folder), purge_step=step + 1, filename_suffix=suffix, flush_secs=5
        )

    def log(self, line: dict[str, Any]) -> None:
        line = _with_a_key_per_source(line)
        for name in line.keys() - {"step", "time"}:
            if isinstance(line[name], int | float):  # A callback may add text.
                self._writer.add_scalar(name, float(line[name]), line["step"], line["time"])

    def close(self) -> None:
        if self._writer:
            self._writer.close()


class Wandb:
    def __init__(self, config: Config, folder: Path, run_id: str, name: str) -> None:
        import wandb

        project = config.log.wandb
        # W&B's metadata would include the command line, which may have a URL with a password.
        settings = wandb.Settings(
            silent=True, console="off", x_disable_stats=True, x_disable_meta=True
        )
        self._run = wandb.init(
            id=run_id,
            resume="allow",
            name=name,
            project=project if isinstance(project, str) else os.getenv("WANDB_PROJECT", PROJECT),
            dir=folder,
            config=to_tree(config),
            reinit="create_new",
            settings=settings,
        )
        # W&B's built-in step may only increase, so it would drop the values of redone steps.
        self._run.define_metric("*", step_metric="step")

    def resume_from(self, step: int) -> None:
        return

    def log(self, line: dict[str, Any]) -> None:
        line = _with_a_key_per_source(line)
        self._run.log({name: value for name, value in line.items() if name != "time"})

    def close(self) -> None:
        self._run.finish()


def _with_a_key_per_source(line: dict[str, Any]) -> dict[str, Any]:
    """Both trackers group the charts whose names have the same text before the first slash."""
    flat = dict(line)
    for path, loss in flat.pop("eval_loss_by_source", {}).items():
        flat[f"eval_loss_by_source/{path.strip('/')}"] = loss
    return flat


def check_installed(config: Config) -> None:
    if config.log.wandb and not importlib.util.find_spec("wandb"):
        raise UserError("log.wandb needs wandb. Install it with: pip install wandb")


class Trackers:
    """This class runs each tracker on a thread, so that no tracker can slow or stop the run."""

    def __init__(
        self, config: Config, folder: Path, run_id: str, name: str, failed: Callable[[str], None]
    ) -> None:
        factories: dict[str, Callable[[], Tracker]] = {}
        if config.log.tensorboard:
            factories["TensorBoard"] = partial(TensorBoard, folder)
        if config.log.wandb:
            factories["W&B"] = partial(Wandb, config, folder, run_id, name)
        self._failed = failed
        self._queues: dict[str, SimpleQueue[Any]] = {title: SimpleQueue() for title in factories}
        self._threads = [Thread(target=self._serve, args=x, daemon=True) for x in factories.items()]
        for thread in self._threads:
            thread.start()

    def call(self, method: str, *args: Any) -> None:
        """Queues a call of this `Tracker` method for every tracker that has not failed."""
        for calls in list(self._queues.values()):
            calls.put((method, *args))

    def close(self) -> None:
        self.call("close")
        for thread in self._threads:
            thread.join(CLOSING_SECONDS)

    def _serve(self, title: str, factory: Callable[[], Tracker]) -> None:
        try:
            tracker, method = factory(), None
            while method != "close":
                method, *args = self._queues[title].get()
                getattr(tracker, method)(*args)
        except Exception as error:
            del self._queues[title]
            self._failed(f"{title} failed, and the run goes on without it: {error}")
