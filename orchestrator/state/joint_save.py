"""This module saves the state that is spread over workers and snapshot stores, without a driver.

It is for ranks that can no longer save together, because a peer has died or no generation is
running. Each actor writes an *offer*, which lists the shards that it holds. From the same offers,
all actors compute the same complete snapshot and the same writer for each of its shards. The
staging directory is named after that result, so actors that have seen different offers cannot mix
their files. The first writer seals it.
"""

import hashlib
import json
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial, reduce
from typing import TYPE_CHECKING, NamedTuple

from orchestrator.state import drafts
from orchestrator.state.checkpoint_dir import LocalCheckpointDir, step_of
from orchestrator.state.drafts import Seal, UnloggedLines
from orchestrator.state.manifest import TrainState
from orchestrator.state.save_board import SaveBoard, Status
from orchestrator.state.snapshot_index import (
    ShardMetadata,
    SnapshotChunk,
    SnapshotManifest,
    SnapshotVersion,
    latest_complete,
)

if TYPE_CHECKING:  # A snapshot store imports torch only if it has to write.
    from orchestrator.state.shards import TensorShard

SETTLE_SECONDS, GIVE_UP_SECONDS = 3.0, 8.0
"""Leases expire a few seconds apart. So an actor writes only when no other has arrived for the
first of these, and gives up on an incomplete state after the second."""
WORKER, STORE = "worker", "store"


class Offer(NamedTuple):
    chunks: Sequence[SnapshotChunk]
    lines: UnloggedLines


class JointSave:
    """This is one actor's part. `read` yields the shards that a manifest locates in this actor."""

    def __init__(
        self,
        checkpoint_dir: LocalCheckpointDir,
        board: SaveBoard,
        seal: Seal,
        chunks: Sequence[SnapshotChunk],
        read: Callable[[SnapshotManifest], Iterator["TensorShard"]],
    ) -> None:
        self._dir, self._board, self._seal, self._read = checkpoint_dir, board, seal, read
        # Weights that gave a non-finite gradient must not replace good checkpoints.
        self._own = Offer([chunk for chunk in chunks if not chunk.state.bad_steps], seal.lines)
        self._offers = {board.name: self._own}
        self._written: set[str] = set()

    def run(self, status: Status = "ready") -> None:
        """Returns once the newest complete state is saved, or if there is no such state."""
        self._post_offer()
        self._board.announce(status)
        steps = [chunk.version.step for chunk in self._own.chunks]
        newest = max(steps + [line["step"] for line in self._own.lines.metrics], default=0)
        actors: list[str] = []
        changed_at, manifest, is_planned = time.monotonic(), None, False
        while True:
            statuses = self._board.statuses()
            is_any_busy = "busy" in statuses.values()
            if is_any_busy or sorted(statuses) != actors:
                actors, changed_at, is_planned = sorted(statuses), time.monotonic(), False
            quiet_seconds = time.monotonic() - changed_at
            if not is_any_busy:
                saved_step, has_ended = self._dir.retry.call(self._saved)
                if newest <= saved_step:
                    return
                if quiet_seconds > SETTLE_SECONDS and not is_planned:
                    manifest, is_planned = self._newest_complete(actors), True
                if is_planned and manifest and manifest.version.step > saved_step:
                    self._write(manifest, actors)
                elif is_planned and (has_ended or quiet_seconds > GIVE_UP_SECONDS):
                    return
            time.sleep(self._board.pause_seconds)

    def _post_offer(self) -> None:
        chunks = [(c.name, c.version, c.total, c.shards) for c in self._own.chunks]
        text = json.dumps({"chunks": chunks, "lines": asdict(self._own.lines)})
        file = self._board.folder / f"{self._board.name}.offer"
        self._dir.retry.call(partial(drafts.write_whole, file, text))

    def _saved(self) -> tuple[int, bool]:
        """Returns the newest saved step, and whether an actor of this board has sealed its last."""
        seals = drafts.list_drafts(self._dir).values()
        last = [
            seal.step for seal in seals if seal.epoch >= self._board.first_epoch and seal.reason
        ]
        return max([0, *last, *map(step_of, self._dir.list_complete())]), bool(last)

    def _newest_complete(self, actors: list[str]) -> SnapshotManifest | None:
        for actor in set(actors) - self._offers.keys():
            file = self._board.folder / f"{actor}.offer"
            self._offers[actor] = _parse(self._dir.retry.call(file.read_text))
        held = [(actor, chunk) for actor in actors for chunk in self._offers[actor].chunks]
        # Workers are preferred, as they have imported torch. A gap in the metrics is accepted.
        in_workers, in_stores = (
            [pair for pair in held if pair[0].startswith(kind)] for kind in (WORKER, STORE)
        )
        return latest_complete(in_workers, sys.maxsize, in_stores)

    def _write(self, manifest: SnapshotManifest, actors: list[str]) -> None:
        """Writes this actor's shards once. The first writer also seals, once all have written."""
        writers = sorted({location.owner for location in manifest.locations.values()})
        if (name := self._board.name) not in writers:
            return
        from orchestrator.state import checkpoint

        attempt = hashlib.sha256(repr(list(manifest.locations.values())).encode()).hexdigest()[:8]
        staging_dir = self._dir.staging_dir(manifest.version.step, attempt)
        retry, rank = self._dir.retry.call, writers.index(name)
        state = next(c.state for c in self._own.chunks if c.version == manifest.version)
        if attempt not in self._written:
            own = {shard: at for shard, at in manifest.locations.items() if at.owner == name}
            part = replace(manifest, state=state, locations=own)
            retry(lambda: checkpoint.write_shards(staging_dir, rank, self._read(part)))
            self._written.add(attempt)
        if rank == 0:
            with suppress(FileNotFoundError):  # Another writer has not finished yet.
                retry(partial(checkpoint.write_metadata, staging_dir, len(writers)))
                # Rank 0 has the most lines, and only its lines have what callbacks have added.
                logs = (self._offers[actor].lines for actor in actors)
                longest_first = sorted(logs, key=lambda lines: -len(lines.metrics))
                lines = reduce(UnloggedLines.completed_by, longest_first)
                seal = replace(self._seal, lines=lines, generation=manifest.version.generation)
                retry(partial(drafts.seal, self._dir, staging_dir, state, seal))


def _parse(text: str) -> Offer:
    """Reads another actor's offer. Its chunks get a blank state, as each writer has its own."""
    fields, chunks = json.loads(text), []
    for name, version, total, shards in fields["chunks"]:
        metadata = tuple(
            ShardMetadata(tensor, tuple(shape), tuple(offset), tuple(size), dtype)
            for tensor, shape, offset, size, dtype in shards
        )
        chunks.append(SnapshotChunk(name, SnapshotVersion(*version), metadata, TrainState(), total))
    return Offer(chunks, UnloggedLines(**fields["lines"]))
