"""This module reads the shards of a snapshot from the stores, for a rank or for the driver."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from math import prod
from typing import Any

import ray
from ray.exceptions import ActorUnavailableError

from orchestrator.cluster import ray_internals
from orchestrator.cluster.actors import finished
from orchestrator.cluster.snapshots.store import Arrays, Checksums
from orchestrator.protocol.errors import GenerationCancelled
from orchestrator.state.snapshot_checksums import is_intact
from orchestrator.state.snapshot_index import ShardLocation

Wanted = Sequence[tuple[ShardLocation, Any]]
POLL_SECONDS = 0.1
READ_ELEMENTS, READS_AHEAD = 2**22, 3


def fetch(actors: dict[str, Any], cancelled: Callable[[], bool], wanted: Wanted) -> Iterator[Any]:
    """Yields each wanted (shard, slices) for a `Snapshot`, once it has passed its checksums.

    A chunk that lies in this node's object store is read in place. Another store sends the rest.
    """
    here = ray.get_runtime_context().get_node_id()
    names = {at.chunk for at, _ in wanted if here in at.holders}
    mapped = _map_chunks(actors[here], names, cancelled) if names else {}
    sent = _read(actors, [pair for pair in wanted if pair[0].chunk not in mapped], cancelled)
    for at, slices in wanted:
        if at.chunk not in mapped:
            yield next(sent)
            continue
        arrays, checksums = mapped[at.chunk]
        if is_intact(arrays[at.shard_index], checksums[at.shard_index], slices):
            yield arrays[at.shard_index][slices]
        else:  # The store then finds the damage too, and stops offering its copy.
            yield from _read(actors, [(at._replace(owner=here), slices)], cancelled)


def _map_chunks(
    actor: Any, names: set[str], cancelled: Callable[[], bool]
) -> dict[str, tuple[Arrays, Checksums]]:
    located = _Call(actor.locate, names).answer(cancelled)
    return {
        name: (payload[1], checksums)
        for name, (object_id, checksums) in located.items()
        if (payload := ray_internals.get_from_this_node(object_id))
    }


def _read(actors: dict[str, Any], wanted: Wanted, cancelled: Callable[[], bool]) -> Iterator[Any]:
    """Keeps a few small reads under way, so the stores send while the caller loads."""
    reads: deque[tuple[Wanted, dict[str, _Call]]] = deque()

    def oldest_read() -> Arrays:
        group, calls = reads.popleft()
        answers = {node: iter(call.answer(cancelled)) for node, call in calls.items()}
        return [next(answers[at.owner]) for at, _ in group]

    for group in _in_groups(wanted):
        requests = defaultdict(list)
        for at, slices in group:
            requests[at.owner].append((at.chunk, at.shard_index, slices))
        reads.append((group, {node: _Call(actors[node].read, requests[node]) for node in requests}))
        if len(reads) == READS_AHEAD:
            yield from oldest_read()
    while reads:
        yield from oldest_read()


def _in_groups(wanted: Wanted) -> Iterator[Wanted]:
    start = elements = 0
    for end, (_, slices) in enumerate(wanted, 1):
        elements += prod(part.stop - part.start for part in slices)
        if elements >= READ_ELEMENTS or end == len(wanted):
            yield wanted[start:end]
            start, elements = end, 0


class _Call:
    """This is a call that only reads from a store, so it is safe to repeat. It is sent at once."""

    def __init__(self, method: Any, *args: Any) -> None:
        self._send = partial(method.remote, *args)
        self._sent = self._send()

    def answer(self, cancelled: Callable[[], bool]) -> Any:
        try:
            return _wait_for(self._sent, cancelled)
        except ActorUnavailableError:
            # A connection that broke while a link was cut fails only at its next use.
            return _wait_for(self._send(), cancelled)


def _wait_for(call: Any, cancelled: Callable[[], bool]) -> Any:
    while not finished({0: call}, POLL_SECONDS):
        if cancelled():
            raise GenerationCancelled
    return ray.get(call)
