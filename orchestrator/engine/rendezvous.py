"""This module forms and aborts process groups. They use NCCL on real GPUs, and gloo on CPUs."""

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

from orchestrator.common.progress import advance, phase
from orchestrator.engine import environment
from orchestrator.engine.communicators import first_operations
from orchestrator.protocol.errors import GenerationCancelled
from strategies import Layout, torch_internals
from strategies.grid import TIMEOUT, ParallelDims

Address = str | tuple[str, int]
"""An address is a file's path, for ranks on one machine, or else the host and port of rank 0."""
POLL_SECONDS = 0.003


class ProcessGroupManager:
    """This class owns one generation's process groups. Another thread may cancel and abort them."""

    def __init__(self, cancelled: threading.Event | None = None) -> None:
        self._cancelled = cancelled or threading.Event()
        self._is_nccl = False
        self._sockets: list[socket.socket] = []
        self._abort_lock = threading.Lock()
        self._not_connecting = threading.Event()
        self._not_connecting.set()

    @phase("rendezvous")
    def init(
        self,
        layout: Layout,
        rank: int,
        device: torch.device,
        address: Address,
        listener: socket.socket | None = None,
    ) -> ParallelDims:
        """Joins the other ranks, and forms the groups of `layout`."""
        self._store = store = _open_store(address, layout.gpus, rank, listener)
        members = {"rank": rank, "world_size": layout.gpus}
        if device.type == "cuda":
            torch.cuda.set_device(device)
            environment.configure_nccl()
            self._is_nccl = True
            dist.init_process_group("nccl", store=store, timeout=TIMEOUT, **members)  # type: ignore[arg-type]
            return self.connect(ParallelDims.form(layout, device))

        # gloo's socket thread can preempt the sending thread, and then spin waiting for the sender.
        # Under SCHED_BATCH, which gloo's threads inherit, a thread that wakes up preempts no other.
        # That makes small messages five times as fast.
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        self._store = store = _CancellableStore(store, self._cancelled)
        before = {inode for inode, _ in _open_sockets()}
        dist.init_process_group("gloo", store=store, timeout=TIMEOUT, **members)  # type: ignore[arg-type]
        grid = ParallelDims.form(layout, device)
        new = [sock for inode, sock in _open_sockets() if inode not in before]
        self._sockets = _gloo_sockets(new, store, rank, layout.gpus)
        return self._unless_cancelled(grid)

    def connect(self, grid: ParallelDims) -> ParallelDims:
        """Creates the NCCL communicators now, while the GPU's memory is still empty.

        torch would create each one at its first collective, in the middle of a step. The
        communicators are blocking, because torch holds a non-blocking one's lock while it waits,
        and an abort needs the same lock. Creating a blocking one cannot be interrupted, so no rank
        begins until all ranks have arrived.
        """
        if self._store.add("arrived", 1) == grid.layout.gpus:
            self._store.set("all arrived", "")
        _CancellableStore(self._store, self._cancelled).wait(["all arrived"])
        self._not_connecting.clear()
        try:
            for operation in first_operations(grid):
                self._unless_cancelled(grid)
                operation()
                advance()
        finally:
            self._not_connecting.set()
        return self._unless_cancelled(grid)

    def wait_until_not_connecting(self, seconds: float) -> bool:
        """Returns False if the rank is still creating communicators after that time."""
        return self._not_connecting.wait(seconds)

    def _unless_cancelled(self, grid: ParallelDims) -> ParallelDims:
        if self._cancelled.is_set():  # An abort may have come before there was a group to abort.
            raise GenerationCancelled
        return grid

    def abort(self) -> None:
        """Interrupts any collective that this rank is blocked in, even if a peer is frozen."""
        # An abort takes a while, and ends by unregistering all groups. The lock keeps the next
        # generation's groups from forming before that, and from being hit by a late abort.
        with self._abort_lock:
            if self._is_nccl:
                torch_internals.abort_nccl()
        for sock in self._sockets:  # gloo's `abort` does nothing, so its sockets are shut down.
            with suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)

    def destroy(self) -> None:
        """Aborts and frees the groups, so that the process can join another generation."""
        self.abort()
        with self._abort_lock:
            self._is_nccl = False
        torch_internals.forget_groups()
        while self._sockets:
            self._sockets.pop().close()


def _open_store(
    address: Address, ranks: int, rank: int, listener: socket.socket | None
) -> dist.Store:
    if isinstance(address, str):
        return dist.FileStore(address, ranks)
    # Rank 0's `listener` is bound to `address`. torch's own socket would listen on all interfaces.
    descriptor = listener.detach() if listener and rank == 0 else None
    return dist.TCPStore(
        *address, ranks, rank == 0, TIMEOUT, wait_for_workers=False, master_listen_fd=descriptor
    )


class _CancellableStore(dist.Store):
    """This store's waits can be cancelled, in case a rank dies before it has set its keys."""

    def __init__(self, store: dist.Store, cancelled: threading.Event) -> None:
        super().__init__()
        self._store, self._cancelled = store, cancelled

    def wait(self, keys: Sequence[str], _timeout: timedelta | None = None) -> None:
        while not self._store.check(list(keys)):
            if self._cancelled.wait(POLL_SECONDS):
                raise GenerationCancelled

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._store.get(key)

    def set(self, key: str, value: str) -> None:
        self._store.set(key, value)

    def add(self, key: str, value: int) -> int:
        return self._store.add(key, value)


def _open_sockets() -> Iterator[tuple[int, socket.socket]]:
    """Yields each IP socket's inode and a duplicate, which is safe if the original is closed."""
    for path in Path("/proc/self/fd").iterdir():
        with suppress(OSError):  # Another thread may close the descriptor meanwhile.
            if stat.S_ISSOCK(os.fstat(int(path.name)).st_mode):
                sock = socket.socket(fileno=os.dup(int(path.name)))
                if sock.family in (socket.AF_INET, socket.AF_INET6):
                    yield os.fstat(sock.fileno()).st_ino, sock


def _gloo_sockets(
    sockets: list[socket.socket], store: dist.Store, rank: int, ranks: int
) -> list[socket.socket]:
    """Returns gloo's sockets and not Ray's. One end of each is a rank's new listening port."""
    listening = [s for s in sockets if s.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)]
    store.set(f"ports/{rank}", json.dumps([sock.getsockname()[:2] for sock in listening]))
    ports = {tuple(end) for n in range(ranks) for end in json.loads(store.get(f"ports/{n}"))}

    def belongs_to_gloo(sock: socket.socket) -> bool:
        with suppress(OSError):  # The socket is a listener, or its peer has gone.
            return bool({sock.getsockname()[:2], sock.getpeername()[:2]} & ports)
        return False

    return list(filter(belongs_to_gloo, sockets))
