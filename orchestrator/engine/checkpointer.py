"""This module writes a rank's part of a checkpoint, in the background where memory allows."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import takewhile
from pathlib import Path

from orchestrator.common.progress import Phase, phase
from orchestrator.engine.staging import HostBuffer, Staged
from orchestrator.engine.trainer import Trainer
from orchestrator.protocol.errors import TrainingError
from orchestrator.protocol.reports import CheckpointFailed, CheckpointWritten, Report
from orchestrator.state import checkpoint


class AsyncCheckpointer:
    """This class writes one checkpoint at a time. Its `with` block ends the writing thread.

    All ranks make the same calls. Once all have written their shards to the staging directory, rank
    0 writes the metadata and reports the checkpoint. The driver then commits it.
    """

    def __init__(self, trainer: Trainer, report: Callable[[Report], None], may_fail: bool) -> None:
        """With `may_fail`, a failed save is only reported, as snapshots hold the state too."""
        self._trainer, self._grid, self._report = trainer, trainer.grid, report
        # An object store fails only after all its retries, and that ends the run.
        self._may_fail = may_fail and not trainer.spec.checkpoint_dir.retry.is_remote
        self._error = ""
        is_remote = trainer.spec.checkpoint_dir.retry.is_remote
        self._phase: Phase = "object store" if is_remote else "save"
        self.is_best_unsaved = False  # On rank 0, this stays true if the best step's save fails.
        self._executor = ThreadPoolExecutor(1)
        self._host_buffer: HostBuffer | None = None
        self._work: Future[None] | None = None
        self._pending: CheckpointWritten | None = None
        self._closed = threading.Event()

    def __enter__(self) -> "AsyncCheckpointer":
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        if self._host_buffer:
            self._host_buffer.cancel()
        with phase(self._phase):
            self._executor.shutdown()

    def allocate(self) -> HostBuffer:
        """Starts allocating the memory that background saves are written from, if there is none."""
        trainer = self._trainer
        self._host_buffer = self._host_buffer or trainer.stager.allocate(trainer.saved_shards)
        return self._host_buffer

    def begin(self, staging_dir: Path, *, in_background: bool) -> None:
        self.finish()
        self._pending, self._error = CheckpointWritten(staging_dir, self._trainer.state), ""
        self.is_best_unsaved |= self._trainer.state.is_kept_best
        staged = self._stage() if in_background else None

        def write() -> None:
            shards = staged() if staged else self._trainer.state_shards(deduplicate=True)
            wanted = takewhile(lambda _: not self._closed.is_set(), shards)
            checkpoint.write_shards(staging_dir, self._grid.rank, wanted)

        self._work = self._executor.submit(self._run_with_retries, write)
        if not in_background:
            self.finish()

    @property
    def is_pending(self) -> bool:
        """Returns whether a checkpoint has been started, and not yet finalized."""
        return bool(self._pending)

    def is_writing(self) -> bool:
        if self._work and self._work.done():
            self._wait()  # This raises the write's error, if it had one.
        return bool(self._work)

    def finalize(self) -> None:
        """Starts writing the metadata. Call it once every rank has written its shards."""
        saved, self._pending = self._pending, None
        if saved and self._grid.rank == 0:
            self._work = self._executor.submit(self._write_metadata, saved)
        elif saved:
            self.is_best_unsaved = False

    def finish(self) -> None:
        """Waits until the current checkpoint, if there is one, is written and reported."""
        self._wait()
        if self._pending:
            self._trainer.barrier()
            self.finalize()
            self._wait()

    def _write_metadata(self, saved: CheckpointWritten) -> None:
        if not self._error:
            ranks = self._grid.layout.gpus
            self._run_with_retries(lambda: checkpoint.write_metadata(saved.staging_dir, ranks))
        state = saved.state
        failed = CheckpointFailed(saved.staging_dir, state.step, self._error, state.is_kept_best)
        self._report(failed if self._error else saved)
        if state.is_kept_best and not self._error:
            self.is_best_unsaved = False

    def _run_with_retries(self, work: Callable[[], None]) -> None:
        checkpoint_dir = self._trainer.spec.checkpoint_dir
        try:
            checkpoint_dir.retry.call(work, self._closed.wait)
        except OSError as error:
            is_missing = isinstance(error, FileNotFoundError)
            self._error = "a rank could not write its part" if is_missing else str(error.strerror)
            if not self._may_fail:
                raise TrainingError(
                    f"Cannot write a checkpoint to {checkpoint_dir.folder}: {self._error}. "
                    "The earlier ones are intact. Fix the cause, and resume."
                ) from None

    def _wait(self) -> None:
        work, self._work = self._work, None
        if work:
            with phase(self._phase):
                work.result()

    def _stage(self) -> Staged:
        """Starts copying the state to host memory, with a barrier after the part that blocks.

        That part is the pinning of memory on a GPU, and the copy itself otherwise. The barrier
        keeps the wait for a slower rank out of the next step's time.
        """
        trainer, host_buffer = self._trainer, self.allocate()
        if trainer.stager.is_async:
            host_buffer.shards()
            trainer.barrier()
            return trainer.stage(host_buffer)
        staged = trainer.stage(host_buffer)
        trainer.barrier()
        return staged
