"""This module does the driver's I/O on checkpoints, and returns the outcomes as events."""

import uuid
from collections.abc import Callable
from functools import partial
from pathlib import Path

from orchestrator.controller.drafts import publish_drafts
from orchestrator.controller.event_log import EventLog
from orchestrator.controller.events import CheckpointCommitted, CheckpointDamaged
from orchestrator.protocol.reports import CheckpointFailed, CheckpointWritten
from orchestrator.record.display import short
from orchestrator.state.checkpoint_dir import LocalCheckpointDir, step_of
from orchestrator.state.drafts import list_drafts
from orchestrator.state.manifest import CorruptCheckpoint
from orchestrator.state.save_board import BOARD
from orchestrator.state.snapshot_index import SnapshotManifest


class CheckpointManager:
    def __init__(self, checkpoint_dir: LocalCheckpointDir, event_log: EventLog) -> None:
        self._dir, self._event_log = checkpoint_dir, event_log
        self._folder, self._uploads = event_log.folder, event_log.uploads
        self._attempt = ""

    def new_attempt(self) -> str:
        """Returns a new id for staging directories, so ranks of old generations cannot use them."""
        self._attempt = uuid.uuid4().hex[:8]
        return self._attempt

    def continue_attempt(self, attempt: str) -> None:
        self._attempt = attempt

    def discard_attempt(self) -> None:
        """Removes the staging directories that the last attempt did not commit."""
        attempt = self._attempt

        def discard() -> None:
            # Workers whose lease has expired have ended, so their drafts may be the only copy.
            last = {path: seal.step for path, seal in list_drafts(self._dir).items() if seal.reason}
            self._dir.discard_staging_dirs(attempt, spare=last)
            # Workers that were cut off from this driver leave drafts that the run overtakes.
            saved = list(map(step_of, self._dir.list_complete())) if last else []
            for path, step in last.items():
                if saved and step < saved[-1] and step not in saved:
                    self._dir.discard(path)
            if not self._dir.staged_files(f"{BOARD}*", "*.beat"):
                self._dir.discard_staging_dirs(f"{BOARD}*")

        self._uploads.add(discard)

    def publish_drafts(self) -> bool:
        """Takes in what workers have saved by themselves. Returns whether there was anything."""
        self._uploads.finish()
        log = self._event_log
        return publish_drafts(
            self._folder, self._dir, log.display, lambda: log.tokenizer, log.on_event
        )

    def has_sealed_finding(self) -> bool:
        """Returns whether rank 0 has sealed a finding of wrong numbers that is not published."""
        seals = self._dir.retry.call(partial(list_drafts, self._dir)).values()
        return any(seal.is_spoiled for seal in seals)

    def latest(self) -> Path | None:
        self._uploads.finish()
        return self._dir.retry.call(self._dir.latest)

    def commit(self, written: CheckpointWritten) -> CheckpointCommitted | CheckpointFailed:
        """Turns a staging directory into a checkpoint. On S3 that happens in the background."""
        step, is_best = written.state.step, written.state.is_kept_best

        def upload_and_commit() -> None:
            if any(step_of(path) == step for path in self._dir.list_complete()):
                return  # It was sealed while there was no driver, and has been published since.
            self._folder.upload()  # metrics.jsonl must have every step that a checkpoint has.
            path = self._dir.commit(written.staging_dir, written.state)
            self._folder.event(step, "checkpoint", path=str(path))

        try:
            if self._folder.restore_if_missing():
                self._event_log.warn(
                    "The run's folder was moved or removed, so it is made again as "
                    f"{short(self._folder.path)}. Checkpoints and the model go there from now on."
                )
            self._uploads.add(upload_and_commit)
        except OSError as error:
            self._uploads.check()  # This raises an S3 error, which has been retried already.
            return CheckpointFailed(written.staging_dir, step, str(error.strerror), is_best)
        return CheckpointCommitted(step, written.state.eval_history)

    def save(
        self, manifest: SnapshotManifest, write: Callable[[SnapshotManifest, Path], bool]
    ) -> CheckpointWritten | CheckpointFailed | None:
        """Writes a snapshot to a staging directory. Returns None if a snapshot store was lost."""
        staging_dir = self._dir.staging_dir(manifest.version.step, self.new_attempt())
        try:
            if self._dir.retry.call(partial(write, manifest, staging_dir)):
                return CheckpointWritten(staging_dir, manifest.state)
        except OSError as error:
            if self._dir.retry.is_remote:
                raise
            return CheckpointFailed(staging_dir, manifest.version.step, str(error.strerror))
        self._uploads.add(partial(self._dir.discard, staging_dir))
        return None

    def is_damaged(self, corruption: CorruptCheckpoint) -> bool:
        """Rereads the checkpoint on the driver, to confirm the damage that a rank has reported."""
        from orchestrator.state.checkpoint import Checkpoint  # This imports torch.

        return self._dir.retry.call(partial(Checkpoint.confirms, corruption))

    def describe_damage(self, corruption: CorruptCheckpoint) -> CheckpointDamaged:
        """Returns the event, with a step to fall back to only if the newest checkpoint is bad."""
        self._uploads.finish()
        complete = self._dir.retry.call(self._dir.list_complete)
        can_fall_back = len(complete) > 1 and complete[-1] == corruption.checkpoint
        return CheckpointDamaged(corruption, step_of(complete[-2]) if can_fall_back else None)

    def quarantine(self, corruption: CorruptCheckpoint) -> None:
        path = self._dir.retry.call(partial(self._dir.quarantine, corruption.checkpoint))
        message = f"{corruption} It is set aside as {short(path)}, and the previous one is used."
        self._event_log.notify(message, "Damage", "damaged", path=str(path))
