"""The part of a worker that needs torch: it joins a generation, trains, and leaves it again."""

import gc
import os
import pickle
import socket
import threading
import time
import traceback
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch

from orchestrator.cluster import ray_internals
from orchestrator.cluster.classify import classify
from orchestrator.cluster.holders import HoldersVault, fetch
from orchestrator.cluster.orders import Ending, Failure, Orders, Pulse, Seat
from orchestrator.cluster.run_files import Outbox
from orchestrator.engine.environment import cpu_threads
from orchestrator.engine.job import Job, Report
from orchestrator.engine.loop import Loop
from orchestrator.engine.profiler import StepProfiler
from orchestrator.engine.rendezvous import Meeting
from orchestrator.engine.snapshots import Snapshots
from orchestrator.engine.trainer import Requests, Trainer
from orchestrator.engine.warm import warm_up
from orchestrator.state.ledger import Whole
from orchestrator.state.snapshot import Snapshot
from strategies import UserError
from strategies.compiler_internals import seconds_since_compiling
from strategies.grid import Grid

HAND_OVER_SECONDS = 600
CONNECT_GRACE_SECONDS = 2
"""After a cut, a rank has this long to come out of connecting its NCCL communicators."""


class Rank:
    def __init__(
        self,
        signals: Mapping[tuple[int, str], threading.Event],
        folders: Mapping[Path | None, Path],
        gpu: str | None,
        outbox: Outbox,
    ) -> None:
        """`folders` says where this node has each of the driver's. `gpu` is Ray's id for it."""
        self._signals, self._folders, self._gpu = signals, folders, gpu
        self.outbox = outbox
        self._device = torch.device("cpu")
        self._meeting = Meeting()
        self.generation = -1
        self.loop: Loop | None = None

    def warm(self, virtual: bool, job: bytes | None) -> Failure | None:
        """The driver's `job` is still pickled, because reading it imports the model's family."""
        try:
            if not virtual:
                self._device = _device_of(self._gpu)
                cores, gpus = ray_internals.usable_cores(), ray_internals.machine_gpu_count()
                torch.set_num_threads(cpu_threads(cores, gpus))
            warm_up(pickle.loads(job) if job else None, self._device)
        except Exception as error:
            return self._failure(error, f"A worker on {socket.gethostname()}")
        return None

    def call(
        self, seat: Seat, listener: socket.socket | None, work: Callable[..., Any], *args: Any
    ) -> Ending:
        halted = self._signals[seat.generation, "halt"]
        try:
            self.leave()  # this raises if the GPU has failed since the last generation
            self._meeting = Meeting(halted)
            self.generation = seat.generation
            grid = self._meeting.join(seat.layout, seat.rank, self._device, seat.address, listener)
            here = (arg.moved(self._folders) if isinstance(arg, Job) else arg for arg in args)
            return Ending(result=work(grid, *here))
        except Exception as error:
            if halted.is_set():
                self._quit_if_poisoned()
                return Ending()
            return Ending(self._failure(error, f"Rank {seat.rank}"))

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
        if ending.failure and ending.failure.cause == "hardware":
            return ending  # the GPU's memory can no longer be read or trusted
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

        traces = Path(ray_internals.session_folder(), f"traces-{orders.attempt}")
        settings = orders.has_host_room, orders.last_save, StepProfiler(traces, self.outbox.add)
        self.loop = Loop(trainer, orders.attempt, report, asked, snapshots, *settings)
        self.loop.run()

    def pulse(self) -> Pulse:
        since = self.loop and self.loop.stepping_since
        return Pulse(time.monotonic() - since if since else 0.0, seconds_since_compiling())

    def hand_over(self, numbers: Collection[int], holders: list[Any]) -> None:
        assert self.loop and self.loop.snapshots
        self.loop.snapshots.vault = vault = HoldersVault(holders)
        self.loop.snapshots.hand_over(set(numbers))
        vault.is_busy(HAND_OVER_SECONDS)

    def cut(self, generation: int) -> None:
        if generation == self.generation:
            meeting = self._meeting
            meeting.cut()
            # An abort cannot reach a communicator that is still being created. The rank has no
            # state yet, so ending the process is the quickest way to free its GPU.
            if not meeting.wait_until_not_connecting(CONNECT_GRACE_SECONDS):
                os._exit(1)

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
            _log_exception()
            os._exit(1)

    def _failure(self, error: Exception, who: str) -> Failure:
        """Logs and classifies the error that is being handled."""
        _log_exception()
        failure = classify(error, who, self._gpu)
        # After a failed kernel, the next call may report something else, such as an allocation
        # that failed. CUDA then repeats the real error on every call, and this one does not block.
        if self._device.type == "cuda" and torch.cuda.is_initialized():
            try:
                torch.cuda.current_stream(self._device).query()
            except RuntimeError as sticky:
                return classify(sticky, who, self._gpu)
        return failure

    def _is_asked_to(self, name: str) -> bool:
        return self._signals[self.generation, name].is_set()


def _log_exception() -> None:
    with suppress(OSError):  # the node's disk may be full
        traceback.print_exc()


def _device_of(gpu_id: str | None) -> torch.device:
    if not torch.cuda.is_available():
        raise UserError(
            f"{socket.gethostname()} has a GPU that torch {torch.__version__} cannot use. "
            "Install a CUDA build that suits its driver, or set cluster.device=cpu."
        )
    visible = [gpu.id for gpu in ray_internals.local_gpus()]
    return torch.device("cuda", visible.index(str(gpu_id)))
