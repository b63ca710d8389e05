"""Snapshots without Ray: a dictionary takes the place of the snapshot stores."""

import uuid
from typing import NamedTuple
from unittest.mock import patch

from orchestrator.engine.loop import TrainLoop
from orchestrator.engine.snapshotter import Snapshotter
from orchestrator.engine.trainer import ControlFlags, Trainer
from orchestrator.protocol.reports import CheckpointWritten, StepFinished
from orchestrator.state import snapshot
from orchestrator.state.snapshot import Snapshot
from orchestrator.state.snapshot_index import latest_complete
from tests.support.ranks import on_ranks

ALL_STEPS = 10**6


class MemorySink:
    """`stored` maps each chunk's name to the chunk and its arrays."""

    def __init__(self):
        self.stored = {}

    def put(self, chunk, arrays, oldest):
        if oldest:
            self.stored = {n: pair for n, pair in self.stored.items() if pair[0].version >= oldest}
        self.stored[chunk.name] = chunk, [array.copy() for array in arrays]

    def is_busy(self):
        return False


def merged(*stores):
    """Returns the union of several sinks' `stored`."""
    return {name: pair for stored in stores for name, pair in stored.items()}


def manifest_in(stored):
    return latest_complete([("here", chunk) for chunk, _ in stored.values()], ALL_STEPS)


def snapshot_in(stored):
    """Returns the newest complete snapshot, ready for `Trainer.restore`."""

    def fetch(wanted):
        arrays = [stored[at.chunk][1][at.shard_index][slices] for at, slices in wanted]
        assert len(arrays) == 1 or sum(a.nbytes for a in arrays) <= snapshot.BATCH_BYTES
        return arrays

    return Snapshot(manifest_in(stored), fetch)


def live_state(snapshotter):
    """Returns all that the rank holds, as a recovery after a failure would collect it."""
    snapshotter.sink = MemorySink()
    snapshotter.flush_shards(range(len(snapshotter.list_live_shards().shards)))
    return snapshotter.sink.stored


class EveryStepSnapshotter(Snapshotter):
    """Takes a snapshot at every step, whatever that costs, on a GPU too."""

    def __init__(self, trainer, sink=None):
        super().__init__(trainer, sink or MemorySink(), generation=0)

    def is_due(self):
        return True

    def is_busy(self):
        self.wait_until_sent()
        return super().is_busy()


class RankResult(NamedTuple):
    reports: list
    snapshots: dict
    """The chunks of the rank's last two snapshots."""
    live: dict
    """The chunks of all that the rank held at the end."""

    @property
    def metrics(self):
        return [report.metrics for report in self.reports if isinstance(report, StepFinished)]


def train_with_snapshots(run, layout, origin=None, until=None, batch_bytes=snapshot.BATCH_BYTES):
    """Trains from a checkpoint, from stored chunks or from the start, and pauses after `until`.

    Returns a `RankResult` for each rank, and commits the checkpoints that were written.
    """
    work = _train, run.spec, origin, until, batch_bytes, uuid.uuid4().hex
    ranks = on_ranks(layout, *work, shared=True)
    for report in ranks[0].reports:
        if isinstance(report, CheckpointWritten):
            run.spec.checkpoint_dir.commit(report.staging_dir, report.state)
    return ranks


def _train(grid, spec, origin, until, batch_bytes, attempt):
    def poll_flags():
        return ControlFlags(pause=trainer.state.step + 1 == until)

    with patch.object(snapshot, "BATCH_BYTES", batch_bytes):
        trainer, reports = Trainer(spec, grid), []
        trainer.restore(snapshot_in(origin) if isinstance(origin, dict) else origin)
        snapshotter = EveryStepSnapshotter(trainer)
        TrainLoop(trainer, attempt, reports.append, poll_flags, snapshotter).run()
        return RankResult(reports, snapshotter.sink.stored, live_state(snapshotter))
