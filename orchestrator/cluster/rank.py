"""The part of a worker that needs torch: it joins a generation, trains, and leaves it again."""

import gc
import os
import pickle
import re
import socket
import threading
import time
import traceback
from collections.abc import Callable, Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import ray
import torch

from orchestrator.cluster import ray_internals
from orchestrator.cluster.holders import HoldersVault, fetch
from orchestrator.cluster.orders import Ending, Failure, Orders, Seat
from orchestrator.engine.job import Halted, Job, Report, TrainingError
from orchestrator.engine.loop import Loop
from orchestrator.engine.rendezvous import Meeting
from orchestrator.engine.snapshots import Snapshots
from orchestrator.engine.trainer import Requests, Trainer
from orchestrator.engine.warm import warm_up
from orchestrator.state.ledger import Whole
from orchestrator.state.manifest import Damaged
from orchestrator.state.snapshot import Snapshot
from strategies import UserError
from strategies.grid import Grid

HAND_OVER_SECONDS = 600


class Rank:
    def __init__(
        self,
        signals: Mapping[tuple[int, str], threading.Event],
        folders: Mapping[Path | None, Path],
    ) -> None:
        """`folders` says where this node has each of the driver's."""
        self._signals, self._folders = signals, folders
        self._device = torch.device("cpu")
        self._meeting = Meeting()
        self.generation = -1
        self.loop: Loop | None = None

    def warm(self, virtual: bool, model: bytes | None) -> Failure | None:
        """`model` is the driver's config of it, still pickled, as reading it imports the family."""
        try:
            self._device = self._device if virtual else _own_gpu()
            warm_up(pickle.loads(model) if model else None, self._device)
        except Exception as error:
            return _failure(error, f"A worker on {socket.gethostname()}")
        return None

    def call(
        self, seat: Seat, listener: socket.socket | None, work: Callable[..., Any], *args: Any
    ) -> Ending:
        self.leave()
        self._meeting = Meeting(self._signals[seat.generation, "halt"])
        self.generation = seat.generation
        try:
            grid = self._meeting.join(seat.layout, seat.rank, self._device, seat.address, listener)
            here = (arg.moved(self._folders) if isinstance(arg, Job) else arg for arg in args)
            return Ending(result=work(grid, *here))
        except Exception as error:
            if self._is_asked_to("halt"):
                self._quit_if_poisoned()
                return Ending()
            return Ending(_failure(error, f"Rank {seat.rank}"))

    def train(
        self,
        seat: Seat,
        listener: socket.socket | None,
        orders: Orders,
        vault: list[str],
        report: Callable[[Report], None],
    ) -> Ending:
        """`vault` names the nodes whose holders get this rank's snapshots."""
        ending = self.call(seat, listener, self._train, orders, vault, report)
        snapshots = None
        if self.loop:
            snapshots, self.loop.stepping_since = self.loop.snapshots, None
        return Ending(ending.failure, offer=snapshots.offer() if snapshots else None)

    def _train(
        self, grid: Grid, orders: Orders, vault: list[str], report: Callable[[Report], None]
    ) -> None:
        halted = partial(self._is_asked_to, "halt")
        trainer, origin = Trainer(orders.job.moved(self._folders), grid, halted), orders.origin
        if isinstance(origin, Whole):
            trainer.restore(Snapshot(origin, partial(fetch, orders.holders, halted)))
        else:
            trainer.restore(origin)
        snapshots = None
        if orders.has_host_room:
            keepers = HoldersVault([orders.holders[node] for node in vault])
            snapshots = Snapshots(trainer, keepers, self.generation)

        def asked() -> Requests:
            return Requests(stop=self._is_asked_to("stop"), pause=self._is_asked_to("pause"))

        settings = orders.has_host_room, orders.last_save
        self.loop = Loop(trainer, orders.attempt, report, asked, snapshots, *settings)
        self.loop.run()

    def hand_over(self, numbers: Collection[int], holders: list[Any]) -> None:
        assert self.loop and self.loop.snapshots
        self.loop.snapshots.vault = vault = HoldersVault(holders)
        self.loop.snapshots.hand_over(set(numbers))
        vault.is_busy(HAND_OVER_SECONDS)

    def cut(self, generation: int) -> None:
        if generation == self.generation:
            self._meeting.cut()

    def leave(self) -> None:
        self.loop = None
        self._meeting.leave()
        self._meeting = Meeting()
        gc.collect()  # hooks tie a model in cycles
        if self._device.type == "cuda":
            torch.cuda.empty_cache()

    def _quit_if_poisoned(self) -> None:
        """A kernel can trip over an aborted collective's garbage, and CUDA does not recover."""
        try:
            if self._device.type == "cuda":
                torch.cuda.synchronize()
        except RuntimeError:
            os._exit(1)

    def _is_asked_to(self, name: str) -> bool:
        return self._signals[self.generation, name].is_set()


def _own_gpu() -> torch.device:
    if not torch.cuda.is_available():
        raise UserError(
            f"{socket.gethostname()} has a GPU that torch {torch.__version__} cannot use. "
            "Install a CUDA build that suits its driver, or set cluster.device=cpu."
        )
    visible = [gpu.id for gpu in ray_internals.local_gpus()]
    return torch.device("cuda", visible.index(str(ray.get_gpu_ids()[0])))


def _failure(error: Exception, who: str) -> Failure:
    failure = partial(Failure, time=time.time())
    if isinstance(error, Damaged):
        detail = f"{who} cannot read {error.checkpoint}, and the driver can: {error.reason}."
        return failure("unreadable", detail, damage=error)
    if isinstance(error, UserError):
        return failure("bad_request", str(error))
    if isinstance(error, TrainingError):
        return failure("error", str(error))
    if isinstance(error, torch.OutOfMemoryError):
        return failure("out_of_memory", f"{who}: {error}")
    lost_touch = torch.distributed.DistError, ray.exceptions.RayError, Halted
    # gloo raises a bare RuntimeError, which begins with the place in its source.
    if isinstance(error, lost_touch) or re.match(r"\[[^\]]*gloo/|Gloo ", str(error)):
        reason = f"{who} lost touch with another: {str(error).strip().splitlines()[0]}"
        return failure("hang", reason, in_collective=True)
    return failure("error", f"{who} failed.\n{''.join(traceback.format_exception(error))}")
