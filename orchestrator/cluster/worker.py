"""The Ray actor that owns one GPU and runs one rank."""

import gc
import ipaddress
import os
import queue
import socket
import threading
import time
import traceback
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import psutil
import ray

from orchestrator.cluster import ray_internals
from orchestrator.engine.job import Job, Report, TrainingError
from strategies import Layout, UserError

if TYPE_CHECKING:  # a worker answers the driver before it has imported torch
    import torch

    from orchestrator.engine.rendezvous import Address
    from strategies.grid import Grid

LESS_MEMORY = (
    "Resume with less: a lower strategy.micro_batch or strategy.recompute=full for activations, "
    "and a higher strategy.zero or strategy.offload for the state."
)


@dataclass(frozen=True)
class Failure:
    cause: Literal["worker_died", "node_died", "out_of_memory", "error", "bad_request"]
    detail: str
    time: float = 0.0


@dataclass(frozen=True)
class Orders:
    """What every rank of one attempt is told."""

    job: Job
    layout: Layout
    virtual: bool
    start: Path | None
    attempt: str


class Worker:
    """`train` takes one thread for good. The other methods answer at once, on others."""

    def __init__(self) -> None:
        self._ip = ray.util.get_node_ip_address()
        self._listener: socket.socket | None = None
        self._reports: queue.SimpleQueue[Report] = queue.SimpleQueue()
        self._stop = threading.Event()
        # gloo would pick its interface by the host's name, which need not be on Ray's network.
        for name, addresses in psutil.net_if_addrs().items():
            if any(entry.address == self._ip for entry in addresses):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", name)

    def pid(self) -> int:
        return os.getpid()

    def listen(self) -> "Address":
        """Where the ranks meet. It is new for each attempt, so old messages cannot arrive."""
        ip = ipaddress.ip_address(self._ip)
        if ip.is_loopback:  # torch's TCP client asks the name server even about 127.0.0.1
            return str(Path(ray_internals.session_folder(), f"ranks-{uuid.uuid4().hex}"))
        family = socket.AF_INET if ip.version == 4 else socket.AF_INET6
        self._listener = socket.create_server((self._ip, 0), family=family, backlog=4096)
        return self._ip, self._listener.getsockname()[1]

    def train(self, orders: Orders, rank: int, address: "Address") -> Failure | None:
        def work(grid: "Grid") -> None:
            from orchestrator.engine import loop

            tell, stop = self._reports.put, self._stop.is_set
            loop.train(orders.job, grid, orders.start, orders.attempt, tell, stop)

        return self.call(work, (), rank, orders.layout, orders.virtual, address)

    def call(
        self,
        work: Callable[..., Any],
        args: tuple[Any, ...],
        rank: int,
        layout: Layout,
        virtual: bool,
        address: "Address",
    ) -> Any:
        """The result of `work(grid, *args)`, or a `Failure`."""
        gc.disable()  # importing makes millions of objects, and all of them stay
        import torch

        from orchestrator.engine import loop, rendezvous  # noqa: F401

        gc.freeze()
        gc.enable()
        try:
            device = self._device(virtual)
            return work(rendezvous.join(layout, rank, device, address, self._listener), *args)
        except UserError as error:
            return Failure("bad_request", str(error), time.time())
        except TrainingError as error:
            return Failure("error", str(error), time.time())
        except torch.OutOfMemoryError as error:
            return Failure("out_of_memory", f"Rank {rank}: {error}\n{LESS_MEMORY}", time.time())
        except Exception:
            return Failure("error", f"Rank {rank} failed.\n{traceback.format_exc()}", time.time())

    def reports(self, wait_seconds: float) -> list[Report]:
        """All that are new, as soon as there is one."""
        new = []
        with suppress(queue.Empty):
            new.append(self._reports.get(timeout=wait_seconds))
            while True:
                new.append(self._reports.get_nowait())
        return new

    def stop(self) -> None:
        self._stop.set()

    @staticmethod
    def _device(virtual: bool) -> "torch.device":
        import torch

        if virtual:
            return torch.device("cpu")
        if not torch.cuda.is_available():
            raise UserError(
                f"{socket.gethostname()} has a GPU that torch {torch.__version__} cannot use. "
                "Install a CUDA build that suits its driver, or set cluster.device=cpu."
            )
        visible = [gpu.id for gpu in ray_internals.local_gpus()]
        return torch.device("cuda", visible.index(str(ray.get_gpu_ids()[0])))
