"""Writing a rank's part of a checkpoint, while training goes on if there is memory for a copy."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import takewhile
from pathlib import Path

from orchestrator.engine.job import Saved, TrainingError, Unsaved
from orchestrator.engine.staging import HostCopy, Staged
from orchestrator.engine.trainer import Trainer
from orchestrator.state import checkpoint


class Saver:
    """One checkpoint at a time. Use it in a `with` block, which leaves no thread writing.

    All ranks make the same calls. Rank 0 seals a draft once all have written, and reports it.
    """

    def __init__(
        self, trainer: Trainer, report: Callable[[Saved | Unsaved], None], *, may_fail: bool = False
    ) -> None:
        """A save `may_fail`, and be reported as that, where the state is safe in memory."""
        self._trainer, self._grid, self._report = trainer, trainer.grid, report
        # A store has been tried for long enough by the time that it fails.
        self._may_fail = may_fail and not trainer.job.shelf.may_be_down
        self._trouble = ""
        self._thread = ThreadPoolExecutor(1)
        self._host_copy: HostCopy | None = None
        self._work: Future[None] | None = None
        self._unsealed: Saved | None = None
        self._closed = threading.Event()

    def __enter__(self) -> "Saver":
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        if self._host_copy:
            self._host_copy.cancel()
        self._thread.shutdown()

    def allocate(self) -> HostCopy:
        """Starts allocating the memory that background saves are written from, if there is none."""
        trainer = self._trainer
        self._host_copy = self._host_copy or trainer.stager.allocate(trainer.own_state)
        return self._host_copy

    def begin(self, draft: Path, *, in_background: bool) -> None:
        self.finish()
        self._unsealed, self._trouble = Saved(draft, self._trainer.progress), ""
        staged = self._stage() if in_background else None

        def write() -> None:
            boxes = staged() if staged else self._trainer.boxes(once=True)
            wanted = takewhile(lambda _: not self._closed.is_set(), boxes)
            checkpoint.write_boxes(draft, self._grid.rank, wanted)

        self._work = self._thread.submit(self._try, write)
        if not in_background:
            self.finish()

    @property
    def is_unsealed(self) -> bool:
        return bool(self._unsealed)

    def is_writing(self) -> bool:
        if self._work and self._work.done():
            self._wait()  # for its error, if it has one
        return bool(self._work)

    def all_have_written(self) -> None:
        saved, self._unsealed = self._unsealed, None
        if saved and self._grid.rank == 0:
            self._work = self._thread.submit(self._seal, saved)

    def finish(self) -> None:
        self._wait()
        if self._unsealed:
            self._trainer.wait_for_all()
            self.all_have_written()
            self._wait()

    def _seal(self, saved: Saved) -> None:
        if not self._trouble:
            self._try(partial(checkpoint.seal, saved.draft, self._grid.layout.gpus))
        failed = Unsaved(saved.draft, saved.progress.step, self._trouble)
        self._report(failed if self._trouble else saved)

    def _try(self, work: Callable[[], None]) -> None:
        shelf = self._trainer.job.shelf
        try:
            shelf.patiently(work, self._closed.wait)
        except OSError as error:
            is_a_peers = isinstance(error, FileNotFoundError)
            self._trouble = "a rank could not write its part" if is_a_peers else str(error.strerror)
            if not self._may_fail:
                raise TrainingError(
                    f"Cannot write a checkpoint to {shelf.folder}: {self._trouble}. "
                    "The earlier ones are intact. Mend that, and resume."
                ) from None

    def _wait(self) -> None:
        work, self._work = self._work, None
        if work:
            work.result()

    def _stage(self) -> Staged:
        """The ranks meet after the part that blocks, so that no step is timed while one waits.

        On a GPU that part is the pinning, if it has not finished. On the host it is the copy.
        """
        trainer, host_copy = self._trainer, self.allocate()
        if trainer.stager.is_async:
            host_copy.boxes()
            trainer.wait_for_all()
            return trainer.stage(host_copy)
        staged = trainer.stage(host_copy)
        trainer.wait_for_all()
        return staged
