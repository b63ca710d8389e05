"""This module copies logs and traces from the nodes to the run folder, which they may not see.

A worker links a file into its node's outbox, a folder in Ray's session folder. The driver copies
whatever is new in each outbox. The files belong to the node, so they outlive a worker that crashes.
"""

import threading
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from contextlib import contextmanager, suppress
from pathlib import Path
from time import monotonic
from typing import NamedTuple

import ray

from orchestrator.cluster import ray_internals
from orchestrator.cluster.actors import finished, on_node, results_by
from orchestrator.record.folder import RunFolder
from orchestrator.record.result import RunFailed

INTERVAL_SECONDS, READ_TIMEOUT_SECONDS, POLL_SECONDS = 10, 10, 0.2
READ_BYTES = 16 * 2**20


class Outbox:
    """Workers add files to their node's outbox. `token` keeps different pools' files apart."""

    def __init__(self, token: str, node_id: str) -> None:
        self.folder = Path(ray_internals.session_folder(), f"outbox-{token}-{node_id}")

    def add(self, source: Path, name: str) -> None:
        """Queues `source` to be copied to `name` in the run folder, such as `logs/a.out`.

        The file must stay on this node. It may grow, but what it already holds must not change. To
        replace a file in the run folder, add another source under the same name.
        """
        link = self.folder / name
        link.parent.mkdir(parents=True, exist_ok=True)
        link.unlink(missing_ok=True)
        link.symlink_to(source.absolute())


class Block(NamedTuple):
    """A block holds the bytes of the file `source` from `offset` on, for the copy called `name`."""

    name: str
    source: str
    offset: int
    data: bytes


def _read_new(token: str, node_id: str, copied: Mapping[str, int]) -> list[Block]:
    """Reads the outbox's new bytes. `copied` says how much of each source the driver has."""
    folder, blocks, budget = Outbox(token, node_id).folder, [], READ_BYTES
    for link in sorted(folder.rglob("*")):
        with suppress(OSError):  # The entry is a folder, or its source has been removed.
            source = str(link.readlink())
            with link.open("rb") as file:
                offset = file.seek(copied.get(source, 0))
                if data := file.read(budget):
                    blocks.append(Block(str(link.relative_to(folder)), source, offset, data))
                    budget -= len(data)
    return blocks


_read_on_node = ray.remote(max_retries=0)(_read_new)


class FileCollector:
    def __init__(self) -> None:
        self.token = uuid.uuid4().hex[:6]
        self.lost_nodes: Callable[[], Set[str]] = frozenset
        """No read waits for these nodes, which Ray may still list as alive."""
        self._due: set[str] = set()
        self._copied: dict[str, dict[str, int]] = defaultdict(dict)

    def expect(self, node_id: str) -> None:
        """Makes the next `collect` read this node, even if it no longer has a worker by then."""
        self._due.add(node_id)

    def collect(self, target: Path, active: Iterable[str] = ()) -> None:
        """Copies what is new into `target`. The `active` nodes are read next time as well."""
        active = set(active)
        # Another thread may add to the set meanwhile, so it is emptied one item at a time.
        nodes = {self._due.pop() for _ in range(len(self._due))} | active
        self._due |= active
        while nodes:
            answers = self._read(nodes)
            for node, blocks in answers.items():
                for block in blocks:
                    _write(target, block)
                    self._copied[node][block.source] = block.offset + len(block.data)
            sizes = {node: sum(len(b.data) for b in blocks) for node, blocks in answers.items()}
            nodes = {node for node, size in sizes.items() if size == READ_BYTES}

    def _read(self, nodes: set[str]) -> dict[str, list[Block]]:
        """Reads an outbox on the driver's own disk directly, and any other through a Ray task."""
        local = {node for node in nodes if Outbox(self.token, node).folder.exists()}
        args = {node: (self.token, node, self._copied[node]) for node in nodes}
        calls = {n: _read_on_node.options(**on_node(n)).remote(*args[n]) for n in nodes - local}
        answers = {node: _read_new(*args[node]) for node in local}
        deadline = monotonic() + READ_TIMEOUT_SECONDS
        while (awaited := calls.keys() - self.lost_nodes()) and monotonic() < deadline:
            if len(finished({n: calls[n] for n in awaited}, POLL_SECONDS)) == len(awaited):
                break
        return answers | results_by(calls, 0)

    @contextmanager
    def copying_to(self, folder: RunFolder, active: Callable[[], Iterable[str]]) -> Iterator[None]:
        """Collects on a thread during the block, and once more at its end."""
        done = threading.Event()

        def collect() -> None:
            # Nothing is written before the folder holds a run. A run must not fail because of its
            # logs, so a full disk or a lost node is ignored.
            if folder.saved_metadata:
                with suppress(OSError, ray.exceptions.RayError, RunFailed):
                    folder.check_not_taken_over()
                    self.collect(folder.path, active())

        def repeat() -> None:
            while not done.wait(INTERVAL_SECONDS):
                collect()

        (thread := threading.Thread(target=repeat, daemon=True)).start()
        try:
            yield
        finally:
            done.set()
            thread.join()
            collect()


def _write(target: Path, block: Block) -> None:
    (path := target / block.name).parent.mkdir(parents=True, exist_ok=True)
    # If the user has removed the copy, the new copy has only the new bytes.
    with path.open("ab") as file:
        file.truncate(min(block.offset, file.tell()))
        file.write(block.data)
