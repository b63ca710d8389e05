"""A run on real raylets, and all that can be done to it."""

import random
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from orchestrator.cluster.embedded import EmbeddedCluster
from tests.support.drivers import driver, is_alive, lines_of

MOST_NODES, MOST_GPUS = 3, 4


class Target:
    """Each fault returns whether it found anything to hit. `tend` does an operator's part."""

    def __init__(
        self, cluster: EmbeddedCluster, folder: Path, overrides: list[str], draw: random.Random
    ) -> None:
        self.cluster, self.folder, self._overrides, self._draw = cluster, folder, overrides, draw
        self.nodes: dict[str, int] = {}
        self._mends: list[tuple[float, Callable[[], None]]] = []
        self._frozen: set[str] = set()
        self._stack, self._filler = ExitStack(), folder / ".filler"
        self.run: Any = None
        self.damaged = 0

    @contextmanager
    def running(self, *sizes: int) -> Iterator[None]:
        self.nodes = {self.cluster.add_node(gpus): gpus for gpus in sizes}
        with self._stack:
            self._start()
            yield

    def _start(self) -> None:
        self._filler.unlink(missing_ok=True)  # a command is refused on a full disk
        env = self.cluster.environment | {"RAY_ADDRESS": self.cluster.address}
        self.run = self._stack.enter_context(driver(self.folder, *self._overrides, env=env))

    def tend(self, *, at_once: bool = False) -> None:
        """Mends what is due. A driver that ends of itself is a failure."""
        assert self.run.process.poll() is None, f"the driver ended:\n{self.run.output[-3000:]}"
        for mend in [mend for mend in self._mends if at_once or mend[0] < time.monotonic()]:
            self._mends.remove(mend)
            mend[1]()

    def _later(self, low: float, high: float, mend: Callable[[], None]) -> None:
        self._mends.append((time.monotonic() + self._draw.uniform(low, high), mend))

    def processes(self, title: str = "") -> list[psutil.Process]:
        """Of this cluster alone."""
        found = []
        for process in self.cluster.processes():
            with suppress(psutil.Error):
                if "".join(process.cmdline()[:1]).startswith(title) and is_alive(process):
                    found.append(process)
        return found

    def phase(self) -> str:
        """What the run is doing."""
        last = [e for e in lines_of(self.folder / "events.jsonl") if e["time"] > self.started_at]
        steps = lines_of(self.folder / "metrics.jsonl")[-1:]
        if not steps or steps[0]["time"] < self.started_at:
            return "start-up"
        turns = [e["time"] for e in last if e["kind"] in ("plan", "failure")]
        if steps[0]["time"] < max(turns, default=0):
            return "recovery"
        return "save" if self._drafts() else "step"

    @property
    def started_at(self) -> float:
        return psutil.Process(self.run.process.pid).create_time()

    @property
    def unfound_damage(self) -> int:
        return self.damaged - len(list(self.folder.glob("checkpoints/damaged-*")))

    def _drafts(self) -> list[Path]:
        return list(self.folder.glob("checkpoints/.draft-*"))

    def _signal(self, title: str, number: int) -> bool:
        with suppress(IndexError, psutil.NoSuchProcess):
            awake = [p for p in self.processes(title) if p.status() != psutil.STATUS_STOPPED]
            self._draw.choice(awake).send_signal(number)
            return True
        return False

    def kill_worker(self) -> bool:
        return self._signal("ray::Worker", signal.SIGKILL)

    def freeze_worker(self) -> bool:
        return self._signal("ray::Worker", signal.SIGSTOP)

    def kill_holder(self) -> bool:
        return self._signal("ray::Holder", signal.SIGKILL)

    def kill_driver(self) -> bool:
        """And types the command again."""
        self.run.process.kill()
        self.run.process.wait()
        self._start()
        return True

    def kill_node(self) -> bool:
        """The last one is replaced."""
        self.cluster.kill_node(node := self._draw.choice(list(self.nodes)))
        del self.nodes[node]
        self._frozen.discard(node)
        return bool(self.nodes) or self.add_node()

    def add_node(self) -> bool:
        room = MOST_GPUS - sum(self.nodes.values())
        if room and len(self.nodes) < MOST_NODES:
            gpus = self._draw.randint(1, min(room, 2))
            self.nodes[self.cluster.add_node(gpus)] = gpus
            return True
        return False

    def freeze_node(self) -> bool:
        """It thaws before the run has noticed, or after."""
        if not (awake := [node for node in self.nodes if node not in self._frozen]):
            return False
        self.cluster.freeze_node(node := self._draw.choice(awake))
        self._frozen.add(node)

        def thaw() -> None:
            if node in self._frozen:
                self._frozen.remove(node)
                self.cluster.thaw_node(node)

        self._later(2, 12, thaw)
        return True

    def fill_disk(self) -> bool:
        """Only a disk that was mounted for this run."""
        if not self.folder.is_mount() or self._filler.exists() or self.phase() == "start-up":
            return False
        with self._filler.open("wb", buffering=0) as file, suppress(OSError):
            while True:
                file.write(bytes(2**16))
        self._later(2, 6, lambda: self._filler.unlink(missing_ok=True))
        return True

    def truncate_checkpoint(self) -> bool:
        return self._damage(lambda data, at: data[:at])

    def corrupt_checkpoint(self) -> bool:
        def garble(data: bytes, at: int) -> bytes:
            return data[:at] + bytes(byte ^ 1 for byte in data[at : at + 2048]) + data[at + 2048 :]

        return self._damage(garble)

    def _damage(self, change: Callable[[bytes, int], bytes]) -> bool:
        """Of the newest. The driver is killed too, so that it has to be read."""
        if not list(self.folder.glob("checkpoints/step-*"))[1:] or self.unfound_damage:
            return False
        self.run.process.kill()
        self.run.process.wait()
        newest = max(self.folder.glob("checkpoints/step-*"))
        file = self._draw.choice(sorted(f for f in newest.iterdir() if f.stat().st_size))
        data = file.read_bytes()
        with file.open("r+b") as target:
            target.write(change(data, self._draw.randrange(len(data) - 2)))
            target.truncate()
        self.damaged += 1
        self._start()
        return True
