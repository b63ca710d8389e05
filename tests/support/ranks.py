"""Runs a function on the ranks of a layout, which are real processes.

Without a GPU they use gloo, and are forked from a server that has already imported torch. With any
GPU they use NCCL, and are spawned, because CUDA does not survive a fork. Ranks share the GPUs if
there are too few. SPAWN_RANKS=1 spawns them on a CPU too.
"""

import gc
import importlib
import multiprocessing
import os
import tempfile
import traceback
from contextlib import suppress
from multiprocessing.connection import wait
from typing import NamedTuple

import torch
import torch.distributed as dist

from orchestrator.engine import rendezvous
from strategies.kernels.failures import FAILURES

FORK = multiprocessing.get_context("forkserver")
FORK.set_forkserver_preload(["tests.support.hide_gpus", "tests.support.preload"])
SPAWN = multiprocessing.get_context("spawn")
SPARE_PROCESSES = min(8, max(len(os.sched_getaffinity(0)) - 2, 0))
"""This many processes are spawned ahead of need, as each spends seconds on its imports."""
HISTORY = []
"""It holds the number of ranks and the `Placement` of each layout that was started."""
DROPPED = {}
"""It holds the reason for each fast path that has failed on some rank."""
_SHARED, _SPARES = {}, []
_process_groups = None


class Placement(NamedTuple):
    """This says how the ranks of a layout are started, and how many GPUs they share."""

    spawned: bool
    gpus: int
    share_gpus: bool

    @classmethod
    def of(cls, ranks, cpu=False):
        gpus = 0 if cpu else torch.cuda.device_count()
        spawned = bool(gpus or (not cpu and os.environ.get("SPAWN_RANKS") == "1"))
        return cls(spawned, gpus, 0 < gpus < ranks)

    @property
    def backend(self):
        return "nccl" if self.gpus else "gloo"

    def __str__(self):
        return f"{'spawned' if self.spawned else 'forked'} on {self.backend}"

    def device(self, rank):
        return torch.device("cuda", rank % self.gpus) if self.gpus else torch.device("cpu")


def on_ranks(layout, function, *args, timeout=300, cpu=False, listener=None, shared=False):
    """Returns `function(grid, *args)` of each rank, or raises the first rank's error.

    A function that patches nothing may run on `shared` processes. Those live from layout to layout,
    as workers do, so that slow first-time work is done only once.
    """
    placement = Placement.of(layout.gpus, cpu)
    ranks = Ranks(placement)
    if shared:  # A string names separate processes, for functions that change the same settings.
        ranks = _SHARED.setdefault((placement, shared), ranks)
    results = None
    with tempfile.TemporaryDirectory() as folder:
        address = listener.getsockname()[:2] if listener else f"{folder}/ranks"
        try:
            ranks.start(layout, address, function, *args, listener=listener)
            results = ranks.results(layout.gpus, timeout)
        finally:
            if results is None or not shared:
                ranks.kill()
    if shared and placement.spawned:
        # The next layout may be smaller, and would leave some ranks with their peers gone.
        ranks.leave_groups()
    return results


def abort_groups():
    """Frees this rank from its collectives. Another thread of the rank's process calls it."""
    _process_groups.abort()


class Ranks:
    """These processes can run one layout after another. Rank N is always the Nth process."""

    def __init__(self, placement):
        self._placement, self._processes = placement, []

    def start(self, layout, address, function, *args, listener=None):
        placement = self._placement
        missing = layout.gpus - len(self._processes)
        if placement.spawned:
            self._processes += _spawned(max(missing, 0))
        else:
            self._processes += [_start(FORK) for _ in range(missing)]
        HISTORY.append((layout.gpus, placement))
        for rank, (_, pipe) in enumerate(self._processes[: layout.gpus]):
            place = (layout, rank, placement.device(rank), address, None if rank else listener)
            pipe.send((placement, place, function, args))

    def results(self, count, timeout=300):
        """Returns what the first `count` ranks return, or raises the first error."""
        pipes, results = [pipe for _, pipe in self._processes[:count]], {}
        while waiting := [pipe for pipe in pipes if pipe not in results]:
            ready = wait(waiting, timeout)
            assert ready, f"the ranks hang: {[pipes.index(pipe) for pipe in waiting]}"
            for pipe in ready:
                results[pipe], error, trace, dropped = pipe.recv()
                DROPPED.update(dropped)
                if error:
                    raise error from RuntimeError(f"on rank {pipes.index(pipe)}:\n{trace}")
        return [results[pipe] for pipe in pipes]

    def leave_groups(self):
        for _, pipe in self._processes:
            pipe.send(None)

    def kill(self):
        for process, _ in self._processes:
            process.kill()
        while self._processes:
            self._processes.pop()[0].join()


def _spawned(count):
    """Takes the oldest spare processes, and starts others in their place."""
    _SPARES.extend(_start(SPAWN) for _ in range(count + SPARE_PROCESSES - len(_SPARES)))
    return [_SPARES.pop(0) for _ in range(count)]


def _start(context):
    pipe, end = context.Pipe()
    (process := context.Process(target=_serve, args=(end,), daemon=True)).start()
    end.close()
    return process, pipe


def _serve(pipe):
    global _process_groups
    importlib.import_module("tests.support.preload")  # a forked process has it already
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    with suppress(EOFError):
        while True:
            request = pipe.recv()
            if _process_groups:  # only now, as the others may have needed this rank's sockets
                _process_groups.destroy()
                _process_groups = None
                gc.collect()
            if request:
                _process_groups = rendezvous.ProcessGroupManager()
                try:
                    pipe.send((_call(*request), None, None, FAILURES))
                except Exception as error:
                    pipe.send((None, error, traceback.format_exc(), FAILURES))


def _call(placement, place, function, args):
    if placement.share_gpus:
        # NCCL refuses two ranks on one GPU, unless it takes them to be on two hosts.
        os.environ.update(NCCL_HOSTID=f"process-{os.getpid()}", NCCL_IB_DISABLE="1")
    grid = _process_groups.init(*place)
    backend = dist.get_backend(grid["world"].process_group)
    assert placement.backend in backend, f"the ranks use {backend}, not {placement.backend}"
    result = function(grid, *args)
    if not placement.gpus:
        return result
    torch.cuda.synchronize()  # so that a kernel's error fails the test that launched it
    return _on_cpu(result)


def _on_cpu(value):
    """A CUDA tensor would be sent as a handle to memory that goes with this process."""
    if type(value) in (list, tuple):
        return type(value)(map(_on_cpu, value))
    if type(value) is dict:
        return {key: _on_cpu(item) for key, item in value.items()}
    return value.detach().cpu() if isinstance(value, torch.Tensor) else value
