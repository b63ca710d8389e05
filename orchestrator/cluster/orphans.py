"""This module is what a worker does when its lease expires: it saves.

Ranks that are training stop after a step and write a checkpoint as usual, and rank 0 seals it. If
they cannot, `JointSave` gathers the state from all workers and stores. Nothing here calls Ray, and
nothing waits for the rank's own thread without a limit, because that thread may be blocked.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from orchestrator.cluster.lease import Expiry, LeaseTerms
from orchestrator.protocol.guards import ChecksPassed, StateSpoiled
from orchestrator.protocol.lease import SAVE_SECONDS
from orchestrator.protocol.reports import CheckpointWritten, Report
from orchestrator.protocol.unlogged import lines_of_metrics, lines_of_reports
from orchestrator.state import drafts
from orchestrator.state.checkpoint_dir import LocalCheckpointDir, make_folder
from orchestrator.state.drafts import Seal
from orchestrator.state.joint_save import WORKER, JointSave
from orchestrator.state.save_board import SaveBoard
from orchestrator.state.snapshot_index import SnapshotManifest

if TYPE_CHECKING:  # These import torch.
    from orchestrator.cluster.runtime import WorkerRuntime
    from orchestrator.engine.loop import TrainLoop
    from orchestrator.state.shards import TensorShard

STEP_SECONDS, STEP_SECONDS_WITHOUT_HEAD = 30.0, 10.0
"""The ranks have this long to finish their step. Then the step before it is saved."""
PATIENT_SECONDS = 300.0
"""They have this long if interrupting them would lose steps, as it does in an evaluation."""
RETURN_SECONDS = 2.0  # After an abort, the rank's thread has this long to leave the loop.
POLL_SECONDS = 0.05


class OrphanedWorker:
    """`runtime` returns None until the worker is warm. Only rank 0 has `reports`."""

    def __init__(
        self, runtime: Callable[[], "WorkerRuntime | None"], reports: Callable[[], list[Report]]
    ) -> None:
        self._runtime, self._reports = runtime, reports
        self._sealed: set[tuple[Path, int, str]] = set()

    def keep_checkpoints(self, terms: LeaseTerms, reason: str = "") -> None:
        reports, runtime, checkpoint_dir = self._reports(), self._runtime(), terms.checkpoint_dir
        if not (checkpoint_dir and runtime and (loop := runtime.loop)):
            return
        seal = Seal(terms.epoch, reason=reason, generation=runtime.generation)
        for report in reports:
            match report:
                case ChecksPassed(step):
                    seal = replace(seal, checked_step=step)
                    continue
                case CheckpointWritten(staging_dir, state):
                    write = partial(drafts.seal, checkpoint_dir, staging_dir, state)
                case StateSpoiled(step):
                    staging_dir = checkpoint_dir.staging_dir(step, "spoiled")
                    write = partial(_seal_as_spoiled, staging_dir, step)
                case _:
                    continue
            if (key := (staging_dir, terms.epoch, reason)) not in self._sealed:
                lines = lines_of_reports(reports, loop.trainer.spec.sampling)
                with suppress(FileNotFoundError):  # A driver has committed it already.
                    checkpoint_dir.retry.call(partial(write, replace(seal, lines=lines)))
                self._sealed.add(key)

    def save(self, terms: LeaseTerms, expiry: Expiry) -> None:
        runtime, checkpoint_dir = self._runtime(), terms.checkpoint_dir
        if not (checkpoint_dir and runtime and (runtime.is_training or runtime.loop)):
            return
        runtime.signal("stop")
        with SaveBoard(checkpoint_dir, terms.first_epoch, WORKER) as board:
            has_stopped = _wait_until_stopped(runtime, board, expiry) and not runtime.last_failure
            if not has_stopped:
                _interrupt(runtime)
            self.keep_checkpoints(terms, expiry.reason)
            seal = Seal(terms.epoch, reason=expiry.reason)
            joint_save = self._joint_save(runtime, checkpoint_dir, board, seal)
            joint_save.run("ready" if has_stopped else "failed")

    def _joint_save(
        self,
        runtime: "WorkerRuntime",
        checkpoint_dir: LocalCheckpointDir,
        board: SaveBoard,
        seal: Seal,
    ) -> JointSave:
        loop, chunk = runtime.loop, runtime.live_shards()
        if loop:
            sampling, recent = loop.trainer.spec.sampling, chunk.recent if chunk else ()
            lines = lines_of_reports(self._reports(), sampling)
            seal = replace(seal, lines=lines.completed_by(lines_of_metrics(recent, sampling)))

        def read(manifest: SnapshotManifest) -> Iterator["TensorShard"]:
            assert loop
            trainer = loop.trainer
            held = (*(shard for shard, _ in trainer.assigned_shards), *trainer.buffers())
            by_metadata = {shard.metadata: shard for shard in held}
            yield from (by_metadata[metadata] for metadata in manifest.locations)
            if not trainer.is_consistent or trainer.state.step != manifest.version.step:
                raise RuntimeError("The rank updated its weights while they were being saved.")

        return JointSave(checkpoint_dir, board, seal, [chunk] if chunk else [], read)


def _wait_until_stopped(runtime: "WorkerRuntime", board: SaveBoard, expiry: Expiry) -> bool:
    """Returns False if the rank should be interrupted, because it will not stop in time."""
    started = list_at = time.monotonic()
    while runtime.is_training:
        runtime.signal("stop")  # The generation may have begun since the last signal.
        if time.monotonic() >= list_at:
            if "failed" in board.statuses().values() or board.has_deaths:
                return False
            list_at = time.monotonic() + board.pause_seconds
        if time.monotonic() - started > _seconds_to_stop(runtime.loop, expiry):
            return False
        time.sleep(POLL_SECONDS)
    return True


def _seconds_to_stop(loop: "TrainLoop | None", expiry: Expiry) -> float:
    if loop and loop.is_leaving:
        return SAVE_SECONDS
    if loop and not loop.snapshotter:  # The ranks can save only together.
        return PATIENT_SECONDS
    if expiry.is_head_lost:
        return STEP_SECONDS_WITHOUT_HEAD
    return PATIENT_SECONDS if loop and not loop.trainer.is_consistent else STEP_SECONDS


def _interrupt(runtime: "WorkerRuntime") -> None:
    """Ends the rank's step without an update, and frees the peers that wait for this rank."""
    runtime.signal("cancel")
    runtime.abort(runtime.generation)
    deadline = time.monotonic() + RETURN_SECONDS
    while runtime.is_training and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)


def _seal_as_spoiled(staging_dir: Path, step: int, seal: Seal) -> None:
    make_folder(staging_dir)
    drafts.write_seal(staging_dir, replace(seal, step=step, is_spoiled=True))
