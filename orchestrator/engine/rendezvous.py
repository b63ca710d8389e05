"""Joining the other ranks, and getting free of them: over NCCL on real GPUs, else over gloo."""

import json
import os
import socket
import stat
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from orchestrator.engine import environment, torch_internals
from orchestrator.engine.communicators import first_operations
from orchestrator.engine.job import Halted
from strategies import Layout
from strategies.grid import TIMEOUT, Grid

Address = str | tuple[str, int]
"""A file, for ranks on one machine, or the host and port of rank 0."""
POLL_SECONDS = 0.003


class Meeting:
    """One generation's process groups. `cut` is for another thread than the one that trains."""

    def __init__(self, halted: threading.Event | None = None) -> None:
        self._halted = halted or threading.Event()
        self._is_nccl = False
        self._sockets: list[socket.socket] = []
        self._cutting = threading.Lock()
        self._not_connecting = threading.Event()
        self._not_connecting.set()

    def join(
        self,
        layout: Layout,
        rank: int,
        device: torch.device,
        address: Address,
        listener: socket.socket | None = None,
    ) -> Grid:
        """For a port, rank 0 brings the listening socket. torch's own would listen everywhere."""
        self._store = store = _open_store(address, layout.gpus, rank, listener)
        members = {"rank": rank, "world_size": layout.gpus}
        if device.type == "cuda":
            torch.cuda.set_device(device)
            environment.configure_nccl()
            self._is_nccl = True
            dist.init_process_group("nccl", store=store, timeout=TIMEOUT, **members)  # type: ignore[arg-type]
            return self.connect(Grid.form(layout, device))

        # gloo's socket thread spins if it pushes the sender off its core. Under this policy, which
        # gloo's threads inherit, none that wakes does that. Small messages go five times as fast.
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        self._store = store = _HaltableStore(store, self._halted)
        before = {inode for inode, _ in _open_sockets()}
        dist.init_process_group("gloo", store=store, timeout=TIMEOUT, **members)  # type: ignore[arg-type]
        grid = Grid.form(layout, device)
        new = [line for inode, line in _open_sockets() if inode not in before]
        self._sockets = _gloos_among(new, store, rank, layout.gpus)
        return self._unless_halted(grid)

    def connect(self, grid: Grid) -> Grid:
        """Creates the NCCL communicators now, while the GPU's memory is still empty.

        torch would create each one at its first collective, in the middle of a step. They are
        blocking, because torch holds a communicator's lock while it waits for a non-blocking one,
        and an abort needs the same lock. So no rank begins until all are known to have arrived.
        """
        if self._store.add("arrived", 1) == grid.layout.gpus:
            self._store.set("all arrived", "")
        _HaltableStore(self._store, self._halted).wait(["all arrived"])
        self._not_connecting.clear()
        try:
            for operation in first_operations(grid):
                self._unless_halted(grid)
                operation()
        finally:
            self._not_connecting.set()
        return self._unless_halted(grid)

    def wait_until_not_connecting(self, seconds: float) -> bool:
        """Returns False if the rank is still creating communicators after that time."""
        return self._not_connecting.wait(seconds)

    def _unless_halted(self, grid: Grid) -> Grid:
        if self._halted.is_set():  # a cut came too early to find anything
            raise Halted
        return grid

    def cut(self) -> None:
        """Frees this rank from any collective that it waits in, even behind a frozen peer."""
        # An abort takes a while, and ends by forgetting all groups. Those of the next meeting must
        # not be formed before that, nor be aborted by a late call.
        with self._cutting:
            if self._is_nccl:
                torch_internals.abort_nccl()
        for line in self._sockets:  # gloo's own `abort` does nothing
            with suppress(OSError):
                line.shutdown(socket.SHUT_RDWR)

    def leave(self) -> None:
        """Afterwards the process can join another meeting."""
        self.cut()
        with self._cutting:
            self._is_nccl = False
        torch_internals.forget_groups()
        while self._sockets:
            self._sockets.pop().close()


def _open_store(
    address: Address, ranks: int, rank: int, listener: socket.socket | None
) -> dist.Store:
    if isinstance(address, str):
        return dist.FileStore(address, ranks)
    descriptor = listener.detach() if listener and rank == 0 else None
    return dist.TCPStore(
        *address, ranks, rank == 0, TIMEOUT, wait_for_workers=False, master_listen_fd=descriptor
    )


class _HaltableStore(dist.Store):
    """A rank that dies before it has joined would otherwise keep the rest waiting for its keys."""

    def __init__(self, store: dist.Store, halted: threading.Event) -> None:
        super().__init__()
        self._store, self._halted = store, halted

    def wait(self, keys: Sequence[str], _timeout: timedelta | None = None) -> None:
        while not self._store.check(list(keys)):
            if self._halted.wait(POLL_SECONDS):
                raise Halted

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._store.get(key)

    def set(self, key: str, value: str) -> None:
        self._store.set(key, value)

    def add(self, key: str, value: int) -> int:
        return self._store.add(key, value)


def _open_sockets() -> Iterator[tuple[int, socket.socket]]:
    """A duplicate of each TCP socket, which stays that socket whatever becomes of the original."""
    for path in Path("/proc/self/fd").iterdir():
        with suppress(OSError):  # another thread may close it meanwhile
            if stat.S_ISSOCK(os.fstat(int(path.name)).st_mode):
                line = socket.socket(fileno=os.dup(int(path.name)))
                if line.family in (socket.AF_INET, socket.AF_INET6):
                    yield os.fstat(line.fileno()).st_ino, line


def _gloos_among(
    sockets: list[socket.socket], store: dist.Store, rank: int, ranks: int
) -> list[socket.socket]:
    """Ray opens sockets too. Gloo's are those to or from a port that a rank began to listen on."""
    listening = [s for s in sockets if s.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)]
    store.set(f"ports/{rank}", json.dumps([line.getsockname()[:2] for line in listening]))
    ports = {tuple(end) for n in range(ranks) for end in json.loads(store.get(f"ports/{n}"))}

    def is_gloos(line: socket.socket) -> bool:
        with suppress(OSError):  # it listens, or its peer has gone
            return bool({line.getsockname()[:2], line.getpeername()[:2]} & ports)
        return False

    return list(filter(is_gloos, sockets))
