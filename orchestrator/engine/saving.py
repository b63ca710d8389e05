"""This module decides after which steps a rank writes a checkpoint or takes a snapshot."""

import time
from collections.abc import Callable

from orchestrator.common.progress import phase
from orchestrator.engine.checkpointer import AsyncCheckpointer
from orchestrator.engine.snapshotter import Snapshotter
from orchestrator.engine.trainer import ControlFlags, Trainer
from orchestrator.protocol import reports
from orchestrator.protocol.spec import LastSave
from orchestrator.state.snapshot_index import SnapshotVersion


class SaveSchedule:
    """All ranks decide alike, because they decide from the step's combined flags."""

    def __init__(
        self,
        trainer: Trainer,
        checkpointer: AsyncCheckpointer,
        snapshotter: Snapshotter | None,
        report: Callable[[reports.Report], None],
        attempt: str,
        last_save: LastSave | None,
        *,
        in_background: bool,
    ) -> None:
        self._trainer, self._checkpointer, self._snapshotter = trainer, checkpointer, snapshotter
        self._report, self._attempt, self._in_background = report, attempt, in_background
        self._saved_step, seconds_ago = last_save or (trainer.state.step, 0.0)
        self._saved_at, self._is_save_asked = time.monotonic() - seconds_ago, False
        self._reported_replication = False
        self._last_before_stop: SnapshotVersion | None = None
        config = trainer.spec.config.checkpoint
        is_periodic = config.every_steps or config.every_minutes
        if in_background and is_periodic and trainer.stager.is_async:
            checkpointer.allocate()  # The memory is pinned while the first steps run.

    def add_to(self, asked: ControlFlags) -> ControlFlags:
        """Adds this rank's flags to the driver's requests. The step's all-gather combines them."""
        minutes, snapshotter = self._trainer.spec.config.checkpoint.every_minutes, self._snapshotter
        self._is_save_asked |= asked.save  # A save that has to be postponed stays due.
        is_time = bool(minutes and time.monotonic() - self._saved_at >= 60 * minutes)
        return asked._replace(
            save=self._is_save_asked or is_time,
            still_writing=self._checkpointer.is_writing(),
            still_copying=bool(snapshotter and snapshotter.is_busy()),
            no_snapshot_yet=not (snapshotter and snapshotter.is_due()),
            snapshot_refused=bool(snapshotter and snapshotter.store_error),
            best_unsaved=self._checkpointer.is_best_unsaved,
        )

    @phase("save")
    def maybe_save(self, flags: ControlFlags, *, is_leaving: bool) -> None:
        """`is_leaving` is true if no step follows in this generation."""
        spec, state, checkpointer = self._trainer.spec, self._trainer.state, self._checkpointer
        every, is_last = spec.config.checkpoint.every_steps, spec.ends_at(state)
        # Without snapshots, a checkpoint is the only way to carry the state to the next plan.
        must_save = is_last or state.is_kept_best or (flags.pause and not self._snapshotter)
        is_scheduled = bool(every and state.step // every > self._saved_step // every)
        is_remote = spec.checkpoint_dir.retry.is_remote
        is_busy = is_remote and (flags.still_writing or checkpointer.is_pending)
        # An object store may be down for a long time, and neither training nor a resize should
        # wait for it. So a periodic save is postponed until the previous one has finished.
        is_postponed = is_busy or (is_remote and flags.pause)
        due = flags.stop or ((flags.save or is_scheduled) and not is_postponed)
        # Weights that gave a non-finite gradient must not replace good checkpoints.
        should_save = must_save or (due and not state.bad_steps)
        if not flags.still_writing:
            checkpointer.finalize()
        if should_save:
            staging_dir = spec.checkpoint_dir.staging_dir(state.step, self._attempt)
            in_background = self._in_background and not is_leaving
            checkpointer.begin(staging_dir, in_background=in_background)
            self._saved_step, self._saved_at = state.step, time.monotonic()
            self._is_save_asked = False
        elif is_leaving and not (is_busy and flags.pause):
            checkpointer.finish()
        if is_leaving and self._snapshotter and not checkpointer.is_pending:
            self._snapshotter.is_held = False

    @phase("snapshot")
    def maybe_snapshot(self, flags: ControlFlags) -> None:
        if not self._snapshotter or flags.still_copying:
            return
        if flags.snapshot_refused:
            if reason := self._snapshotter.abandon():
                self._report(reports.SnapshotsStopped(reason))
                self._reported_replication, self._last_before_stop = False, self._snapshotter.last
            return
        if self._snapshotter.last != self._last_before_stop and not self._reported_replication:
            self._reported_replication = True
            self._report(reports.SnapshotReplicated())
        is_due = not flags.no_snapshot_yet and not self._snapshotter.is_held
        if is_due and not self._trainer.spec.ends_at(self._trainer.state):
            self._snapshotter.take()
            if not self._trainer.stager.is_async:
                # The copy blocks. The barrier keeps the wait for it out of the next step's time.
                self._trainer.barrier()
