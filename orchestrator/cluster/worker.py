"""A worker is the Ray actor that owns one GPU. It runs one rank in each of many generations."""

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

from orchestrator.cluster import frozen_stacks, ray_internals
from orchestrator.cluster.nodes.synced_dir import SyncedDir
from orchestrator.cluster.run_files import Outbox
from orchestrator.config.imports import without_unused_packages
from orchestrator.engine import environment
from orchestrator.protocol.liveness import Heartbeat, Inspection
from orchestrator.protocol.reports import Report, SnapshotReplicated
from orchestrator.protocol.worker import (
    Failure,
    RankAssignment,
    TrainRequest,
    WorkerResult,
)

if TYPE_CHECKING:  # A worker must answer the driver before it has imported torch.
    from orchestrator.cluster.runtime import WorkerRuntime

THREADS = 8
LISTEN_BACKLOG = 4096
NO_GENERATION = -1


class Worker:
    """This actor runs all work that uses torch on one thread, and answers other calls at once."""

    def __init__(self, label: str, outbox_token: str) -> None:
        self._label = label
        self._ip = ray.util.get_node_ip_address()
        self._thread = ThreadPoolExecutor(1)
        self._runtime: WorkerRuntime | None = None
        self._folders: dict[Path | None, Path] = {}
        # Each message names its generation, so one that arrives late cannot affect the next.
        self._reports: queue.SimpleQueue[tuple[int, Report]] = queue.SimpleQueue()
        self._signals: dict[tuple[int, str], threading.Event] = defaultdict(threading.Event)
        # gloo and NCCL would each pick an interface that need not be on Ray's network.
        environment.use_interface_of(self._ip)
        frozen_stacks.enable()
        self._outbox = Outbox(outbox_token, ray.get_runtime_context().get_node_id())
        stem = f"logs/{socket.gethostname()}-{os.getpid()}-{outbox_token}"
        with suppress(OSError):  # A worker can run without having its logs copied.
            for file in ray_internals.worker_log_files():
                self._outbox.add(file, stem + file.suffix)

    def __repr__(self) -> str:
        """Returns the dashboard's label. Ray reads it only once, so the rank is in task names."""
        return getattr(self, "_label", "Worker")

    def pid(self) -> int:
        return os.getpid()

    def warm_up(
        self,
        virtual: bool,
        spec: bytes | None,
        synced_dirs: Sequence[SyncedDir],
        quarantined: Collection[str],
    ) -> Failure | Literal["quarantined"] | None:
        """Does the slow set-up before any peer waits. It does not touch a `quarantined` GPU."""
        gpu = next(map(str, ray.get_gpu_ids()), None)
        if gpu in quarantined:
            return "quarantined"
        if not virtual:
            environment.configure_allocator()

        def start() -> Failure | None:
            gc.disable()  # The imports create millions of objects, and none of them is garbage.
            with without_unused_packages():
                from orchestrator.cluster.runtime import WorkerRuntime

            self._find_folders(synced_dirs)
            self._runtime = WorkerRuntime(self._signals, self._folders, gpu, self._outbox)
            failure = self._runtime.warm_up(virtual, spec)
            gc.freeze()
            gc.enable()
            return failure

        return self._thread.submit(start).result()

    def _find_folders(self, synced_dirs: Sequence[SyncedDir]) -> None:
        self._folders.update({d.path: d.local_path() or d.path for d in synced_dirs})

    def listen(self) -> str | tuple[str, int]:
        """Returns a rendezvous address. It is new each time, so no rank can read stale keys."""
        ip = ipaddress.ip_address(self._ip)
        if ip.is_loopback:  # A file is used, as torch's TCPStore queries DNS even for 127.0.0.1.
            return str(Path(ray_internals.session_folder(), f"ranks-{uuid.uuid4().hex}"))
        assert self._runtime
        family = socket.AF_INET if ip.version == 4 else socket.AF_INET6
        listener = socket.create_server((self._ip, 0), family=family, backlog=LISTEN_BACKLOG)
        self._runtime.listener = listener
        return self._ip, listener.getsockname()[1]

    def train(self, rank: RankAssignment, request: TrainRequest, nodes: list[str]) -> WorkerResult:
        """Trains until the generation ends. Snapshots go to the stores on `nodes`."""

        def report(report: Report) -> None:
            self._reports.put((rank.generation, report))

        self._find_folders(request.synced_dirs)
        return self._on_torch_thread(lambda runtime: runtime.train(rank, request, nodes, report))

    def call(self, rank: RankAssignment, work: Callable[..., Any], *args: Any) -> WorkerResult:
        return self._on_torch_thread(lambda runtime: runtime.call(rank, work, *args))

    def flush_shards(self, indices: Collection[int], stores: list[Any]) -> None:
        """Copies these shards of the last `WorkerResult.live_shards` to the snapshot stores."""
        self._on_torch_thread(lambda runtime: runtime.flush_shards(indices, stores))

    def release_gpu(self, generation: int) -> None:
        """Frees the GPU memory that this generation still uses, unless a later one has started."""
        self._on_torch_thread(lambda runtime: runtime.release_gpu(generation))

    def _on_torch_thread(self, work: Callable[["WorkerRuntime"], Any]) -> Any:
        assert self._runtime
        return self._thread.submit(work, self._runtime).result()

    def heartbeat(self) -> Heartbeat:
        return self._runtime.observer.heartbeat() if self._runtime else Heartbeat()

    def inspect(self) -> Inspection:
        return self._runtime.inspect() if self._runtime else Inspection()

    def signal(self, generation: int, name: str) -> None:
        """Sets a flag. "stop" and "pause" act after a step, and "cancel" prevents any update."""
        self._signals[generation, name].set()

    def abort(self, generation: int) -> None:
        """Interrupts any collective that this generation's rank is blocked in."""
        if self._runtime:
            self._runtime.abort(generation)

    def end_reports(self) -> None:
        """Makes a waiting call to `reports` return, by queueing a report that it will discard."""
        self._reports.put((NO_GENERATION, SnapshotReplicated()))

    def reports(self, generation: int, wait_seconds: float) -> list[Report]:
        """Returns all new reports of this generation. It waits up to `wait_seconds` for one."""
        new = []
        with suppress(queue.Empty):
            new.append(self._reports.get(timeout=wait_seconds))
            while True:
                new.append(self._reports.get_nowait())
        return [report for sent_in, report in new if sent_in == generation]
