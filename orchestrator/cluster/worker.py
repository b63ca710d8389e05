"""The Ray actor that owns one GPU. It outlives its plans, and runs one rank of each."""

import gc
import ipaddress
import os
import queue
import socket
import threading
import uuid
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import ray

from orchestrator.cluster import ray_internals
from orchestrator.cluster.orders import Ending, Failure, Orders, Pulse, Seat
from orchestrator.cluster.parcels import Parcel
from orchestrator.cluster.run_files import Outbox
from orchestrator.config.imports import without_unused_packages
from orchestrator.engine import environment
from orchestrator.engine.job import Protected, Report

if TYPE_CHECKING:  # a worker answers the driver before it has imported torch
    from orchestrator.cluster.rank import Rank

THREADS = 8


class Worker:
    """Whatever touches torch takes its turn on one thread. The rest is answered at once.

    A message names its generation, so a late one cannot reach the next.
    """

    def __init__(self, title: str, outbox_token: str) -> None:
        self._title = title
        self._ip = ray.util.get_node_ip_address()
        self._listener: socket.socket | None = None
        self._thread = ThreadPoolExecutor(1)
        self._rank: Rank | None = None
        self._reports: queue.SimpleQueue[tuple[int, Report]] = queue.SimpleQueue()
        self._signals: dict[tuple[int, str], threading.Event] = defaultdict(threading.Event)
        # gloo and NCCL would each pick an interface that need not be on Ray's network.
        environment.use_interface_of(self._ip)
        self._outbox = Outbox(outbox_token, ray.get_runtime_context().get_node_id())
        stem = f"logs/{socket.gethostname()}-{os.getpid()}-{outbox_token}"
        with suppress(OSError):  # a worker can do without its logs
            for file in ray_internals.own_log_files():
                self._outbox.add(file, stem + file.suffix)

    def __repr__(self) -> str:
        """Ray asks only once. The name of its running task has its present seat and state."""
        return getattr(self, "_title", "Worker")

    def pid(self) -> int:
        return os.getpid()

    def warm(
        self,
        virtual: bool,
        job: bytes | None,
        parcels: Sequence[Parcel],
        quarantined: Collection[str],
    ) -> Failure | Literal["quarantined"] | None:
        """Does all that is slow and needs no peers, so that no other rank waits for it.

        A worker that Ray gave one of the `quarantined` GPUs says so, and does not touch that GPU.
        """
        gpu = next(map(str, ray.get_gpu_ids()), None)
        if gpu in quarantined:
            return "quarantined"
        if not virtual:
            environment.configure_allocator()

        def start() -> Failure | None:
            gc.disable()  # importing makes millions of objects, and all of them stay
            with without_unused_packages():
                from orchestrator.cluster.rank import Rank

            folders: dict[Path | None, Path] = {p.path: p.here() or p.path for p in parcels}
            self._rank = Rank(self._signals, folders, gpu, self._outbox)
            failure = self._rank.warm(virtual, job)
            gc.freeze()
            gc.enable()
            return failure

        return self._thread.submit(start).result()

    def listen(self) -> str | tuple[str, int]:
        """Where the ranks meet. It is new for each generation, so old keys cannot be read."""
        ip = ipaddress.ip_address(self._ip)
        if ip.is_loopback:  # torch's TCP client asks the name server even about 127.0.0.1
            return str(Path(ray_internals.session_folder(), f"ranks-{uuid.uuid4().hex}"))
        family = socket.AF_INET if ip.version == 4 else socket.AF_INET6
        self._listener = socket.create_server((self._ip, 0), family=family, backlog=4096)
        return self._ip, self._listener.getsockname()[1]

    def train(self, seat: Seat, orders: Orders, vault: list[str]) -> Ending:
        def report(report: Report) -> None:
            self._reports.put((seat.generation, report))

        return self._in_turn(lambda rank: rank.train(seat, self._listener, orders, vault, report))

    def call(self, seat: Seat, work: Callable[..., Any], *args: Any) -> Ending:
        """`work(grid, *args)`."""
        return self._in_turn(lambda rank: rank.call(seat, self._listener, work, *args))

    def hand_over(self, numbers: Collection[int], holders: list[Any]) -> None:
        self._in_turn(lambda rank: rank.hand_over(numbers, holders))

    def rest(self, generation: int) -> None:
        """Frees what that generation left on the GPU."""
        self._in_turn(lambda rank: rank.leave() if rank.generation == generation else None)

    def _in_turn(self, work: Callable[["Rank"], Any]) -> Any:
        assert self._rank
        return self._thread.submit(work, self._rank).result()

    def pulse(self) -> Pulse:
        return self._rank.pulse() if self._rank else Pulse()

    def signal(self, generation: int, name: str) -> None:
        """`stop` and `pause` act at the end of a step. After `halt` no update is begun."""
        self._signals[generation, name].set()

    def cut(self, generation: int) -> None:
        if self._rank:
            self._rank.cut(generation)

    def end_reports(self) -> None:
        """Ends a wait in `reports`."""
        self._reports.put((-1, Protected()))

    def reports(self, generation: int, wait_seconds: float) -> list[Report]:
        """All that are new, as soon as there is one."""
        new = []
        with suppress(queue.Empty):
            new.append(self._reports.get(timeout=wait_seconds))
            while True:
                new.append(self._reports.get_nowait())
        return [report for own, report in new if own == generation]
