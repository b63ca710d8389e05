"""Sending tokens and weights to the nodes that do not see the driver's own."""

import hashlib
import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError

from orchestrator.cluster import ray_internals
from orchestrator.cluster.actors import on_node

BLOCK_BYTES = 32 * 2**20
BLOCK_SECONDS = 120
Listing = tuple[tuple[str, int, int], ...]


@dataclass(frozen=True)
class Parcel:
    """A folder on the driver's machine."""

    path: Path
    listing: Listing

    @classmethod
    def of(cls, path: Path) -> "Parcel":
        return cls(path, _listing(path))

    @property
    def name(self) -> str:
        return f"parcel-{hashlib.sha256(repr(self).encode()).hexdigest()[:16]}"

    def here(self) -> Path | None:
        """On this node: the folder itself, or a copy that lasts as long as Ray's own files."""
        if _listing(self.path) == self.listing:
            return self.path
        copy = Path(ray_internals.session_folder(), self.name)
        return copy if copy.exists() else None


def deliver(parcel: Parcel, nodes: Sequence[str]) -> dict[str, Exception]:
    """Each block is read once, for all the nodes. Returns those that did not get it, and why."""
    failed: dict[str, Exception] = {}
    for name, offset, block in _blocks(parcel):
        shared = ray.put(block)
        calls = {
            node: _receive.options(**on_node(node)).remote(parcel.name, node, name, offset, shared)
            for node in nodes
            if node not in failed
        }
        for node, call in calls.items():
            try:
                ray.get(call, timeout=BLOCK_SECONDS)
            except RayError as error:
                failed[node] = error
        if not calls:
            break
    return failed


def _blocks(parcel: Parcel) -> Iterator[tuple[str | None, int, bytes]]:
    """The last has no name."""
    for name, size, _ in parcel.listing:
        with (parcel.path / name).open("rb") as file:
            for offset in range(0, max(size, 1), BLOCK_BYTES):
                yield name, offset, file.read(BLOCK_BYTES)
    yield None, 0, b""


@ray.remote(max_retries=0)
def _receive(parcel: str, node: str, name: str | None, offset: int, block: Any) -> None:
    copy = Path(ray_internals.session_folder(), parcel)
    (draft := copy.with_suffix(f".{node}")).mkdir(exist_ok=True)
    if name:
        with (draft / name).open("r+b" if offset else "wb") as file:
            file.seek(offset)
            file.write(block)
        return
    with suppress(OSError):  # another node on the same host was quicker
        draft.rename(copy)
    shutil.rmtree(draft, ignore_errors=True)


def _listing(folder: Path) -> Listing:
    with suppress(OSError):
        files = sorted(file for file in folder.iterdir() if file.is_file())
        return tuple((f.name, f.stat().st_size, int(f.stat().st_mtime)) for f in files)
    return ()
