"""This module finds a complete snapshot among the shards in memory. It does not import torch."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

from orchestrator.state.manifest import TrainState


class ShardMetadata(NamedTuple):
    """This describes a shard without its data. `shape` is the global tensor's shape."""

    name: str
    shape: tuple[int, ...]
    offset: tuple[int, ...]
    size: tuple[int, ...]
    dtype: str = "float32"


class SnapshotVersion(NamedTuple):
    """This identifies a snapshot. Its shards come from one layout, so are equal or disjoint."""

    step: int
    generation: int


@dataclass(frozen=True)
class SnapshotChunk:
    """A chunk describes the shards that one rank sends to a snapshot store in one call."""

    name: str
    version: SnapshotVersion
    shards: tuple[ShardMetadata, ...]
    state: TrainState
    total: int  # This is the number of elements in the whole state.
    recent: tuple[dict[str, Any], ...] = ()
    """These are the metrics of the latest steps, in case the driver has missed them."""


class ShardLocation(NamedTuple):
    owner: Any  # This is the store or the worker that has the shard.
    chunk: str
    shard_index: int
    holders: tuple[Any, ...] = ()  # These all have the chunk, so a reader may ask a nearer one.


@dataclass(frozen=True)
class SnapshotManifest:
    """A manifest gives one location for every shard of a complete snapshot."""

    version: SnapshotVersion
    state: TrainState
    locations: Mapping[ShardMetadata, ShardLocation]
    recent: Sequence[dict[str, Any]]


class DamagedCopy(NamedTuple):
    """This describes a stored chunk that did not match its checksums when it was read."""

    node: str
    step: int
    tensor: str

    def __str__(self) -> str:
        return (
            f"The snapshot of step {self.step} is damaged on the node {self.node[:8]}: "
            f"{self.tensor} does not match its checksum. The run uses another copy if there is "
            "one, and otherwise an older snapshot or the last checkpoint."
        )


_OwnedChunk = tuple[Any, SnapshotChunk]


def latest_complete(
    stored: Iterable[_OwnedChunk], recorded: int, live: Iterable[_OwnedChunk] = ()
) -> SnapshotManifest | None:
    """Returns the newest complete snapshot among these (owner, chunk) pairs, or None.

    A shard is taken from `live`, the workers' own state, only if `stored` lacks it. Owners of the
    same shards each serve an even share of them, so that no single owner serves a whole restore.

    The driver has the metrics up to step `recorded`. A snapshot that would leave a gap is skipped.
    """
    by_version: dict[SnapshotVersion, list[list[_OwnedChunk]]] = defaultdict(lambda: [[], []])
    for preference, pairs in enumerate((stored, live)):
        for owner, chunk in pairs:
            by_version[chunk.version][preference].append((owner, chunk))
    for version, sources in sorted(by_version.items(), key=lambda item: item[0], reverse=True):
        locations: dict[ShardMetadata, ShardLocation] = {}
        load: Counter[Any] = Counter()
        for source in sources:
            copies: dict[tuple[ShardMetadata, ...], list[_OwnedChunk]] = defaultdict(list)
            for owner, chunk in source:
                copies[chunk.shards].append((owner, chunk))
            for equal in sorted(copies.values(), key=len):
                _assign_owners(equal, locations, load)
        chunks = [chunk for source in sources for _, chunk in source]
        recent = max((chunk.recent for chunk in chunks), key=len)
        # The shards are disjoint, so counting elements shows whether the snapshot is complete.
        if load.total() == chunks[0].total and version.step - len(recent) <= recorded:
            return SnapshotManifest(version, chunks[0].state, locations, recent)
    return None


def _assign_owners(
    copies: list[_OwnedChunk], locations: dict[ShardMetadata, ShardLocation], load: Counter[Any]
) -> None:
    """Assigns the new shards of these equal chunks, largest first, to the least loaded owner."""
    shards = copies[0][1].shards
    sizes = {n: prod(shard.size) for n, shard in enumerate(shards) if shard not in locations}
    heap = sorted((load[owner], n, owner, chunk.name) for n, (owner, chunk) in enumerate(copies))
    holders: dict[str, tuple[Any, ...]] = defaultdict(tuple)
    for owner, chunk in copies:
        holders[chunk.name] += (owner,)
    for index in sorted(sizes, key=sizes.__getitem__, reverse=True):
        elements, order, owner, name = heap[0]
        locations[shards[index]] = ShardLocation(owner, name, index, holders[name])
        heapq.heapreplace(heap, (elements + sizes[index], order, owner, name))
    added = [(owner, elements - load[owner]) for elements, _, owner, _ in heap]
    for owner, elements in added:
        load[owner] += elements
