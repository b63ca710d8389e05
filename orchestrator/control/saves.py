"""The driver's part in checkpoints: naming drafts, and what to do when that or a read fails."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from orchestrator.control.errands import Errands
from orchestrator.engine.job import Job, LastSave, Saved, Unsaved
from orchestrator.record.display import short
from orchestrator.record.folder import RunFolder
from orchestrator.record.result import RunFailed
from orchestrator.state.manifest import Damaged
from orchestrator.state.shelf import step_of
from strategies import UserError


class Saves:
    def __init__(
        self, job: Job, step: int, folder: RunFolder, errands: Errands, notice: Callable[..., None]
    ) -> None:
        self._shelf, self._patience = job.shelf, job.config.elastic.wait_timeout_s
        self._folder, self._errands, self._notice = folder, errands, notice
        self.step, self._time = step, time.monotonic()
        """Of the newest."""
        self._failing_since: float | None = None
        self._set_aside: set[Path] = set()

    @property
    def last(self) -> LastSave:
        return LastSave(self.step, time.monotonic() - self._time)

    def publish(self, saved: Saved) -> None:
        if (step := saved.progress.step) <= self.step:  # a step that was redone
            return

        def publish() -> None:
            self._folder.send()  # the curve must have every step that a checkpoint has
            path = self._shelf.publish(saved.draft, saved.progress)
            self._folder.event(step, "checkpoint", path=str(path))

        try:
            self._restore_folder()
            self._errands.add(publish)
        except OSError as error:
            self._errands.check()  # a store has been waited for already
            self.failed(Unsaved(saved.draft, step, str(error.strerror)))
            return
        self.step, self._time = step, time.monotonic()
        if self._failing_since:
            self._failing_since = None
            self._notice("store", "Disk", f"It can be written again: step {step} is saved.")

    def _restore_folder(self) -> None:
        if self._folder.restore_if_missing():
            detail = (
                f"The run's folder was moved or removed, so it is made again as "
                f"{short(self._folder.path)}. The checkpoints and the model go there from now on."
            )
            self._notice("warning", "Warning", detail)

    def failed(self, report: Unsaved) -> None:
        self._shelf.discard(report.draft)
        trouble = f"Step {report.step} cannot be saved in {self._shelf.folder}: {report.reason}."
        if not self._failing_since:
            self._failing_since = time.monotonic()
            self._notice("store", "Disk", f"{trouble} Saving is tried again.")
        if self._patience is not None and time.monotonic() - self._failing_since >= self._patience:
            raise RunFailed(
                f"{trouble} The run waited for elastic.wait_timeout_s={self._patience:g}. "
                "The earlier checkpoints are intact. Mend that, and resume."
            )

    def confirms(self, damage: Damaged) -> bool:
        from orchestrator.state.checkpoint import Checkpoint

        return self._shelf.patiently(partial(Checkpoint.confirms, damage))

    def go_back_from(self, damage: Damaged) -> None:
        """Sets the run's newest checkpoint aside. The only one, or another run's, is an error."""
        self._errands.finish()
        whole = self._shelf.patiently(self._shelf.whole)
        if len(whole) < 2 or whole[-1] != damage.checkpoint:
            raise UserError(f"{damage} There is none to use in its place. Put a good copy back.")
        if damage.checkpoint in self._set_aside:
            raise RunFailed(f"{damage} So it was the last time that it was saved. Check the disk.")
        self._set_aside.add(damage.checkpoint)
        place = self._shelf.patiently(partial(self._shelf.set_aside, damage.checkpoint))
        self.step = step_of(whole[-2])
        detail = f"{damage} It is set aside as {short(place)}, and the one before is taken."
        self._notice("damaged", "Damage", detail, path=str(place))
