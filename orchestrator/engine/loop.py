"""A rank's life under one plan: step, snapshot and save, until the end or a request to leave."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from orchestrator.engine.job import (
    KernelsDropped,
    LastSave,
    Protected,
    Ready,
    Report,
    Stepped,
    TrainingError,
    Unprotected,
)
from orchestrator.engine.pace import Stragglers
from orchestrator.engine.profiler import StepProfiler
from orchestrator.engine.saver import Saver
from orchestrator.engine.snapshots import Snapshots
from orchestrator.engine.trainer import Requests, Trainer

BAD_STEPS_IN_A_ROW = 5


@dataclass
class Loop:
    """Only rank 0 reports. Nothing waits for whoever reads the reports."""

    trainer: Trainer
    attempt: str
    report: Callable[[Report], None]
    asked: Callable[[], Requests]
    """What the driver wants of this rank."""
    snapshots: Snapshots | None = None
    saves_in_background: bool = True
    last_save: LastSave | None = None
    """If the state did not come from there. A save that an earlier plan lost is made up for."""
    profiler: StepProfiler | None = None
    stepping_since: float | None = None
    """None in a phase that may take any time: a first step, an evaluation or a save."""

    def run(self) -> None:
        try:
            self._run()
        finally:
            if self.snapshots:
                self.snapshots.close()

    def _run(self) -> None:
        trainer, stragglers = self.trainer, Stragglers(self.trainer.grid.layout)
        trainer.wait_for_all()
        self._tell(Ready(trainer.progress.step))
        self._reported_drops: set[str] = set()
        # The driver must know now, as a fallback may run out of memory in the first step.
        self._report_dropped_kernels()
        self._saved_step, seconds_ago = self.last_save or (trainer.progress.step, 0.0)
        self._saved_at, self._is_protected = time.monotonic() - seconds_ago, False
        with Saver(trainer, self.report, may_fail=bool(self.snapshots)) as saver:
            checkpoints = trainer.job.config.checkpoint
            is_periodic = checkpoints.every_steps or checkpoints.every_minutes
            if self.saves_in_background and is_periodic and trainer.stager.is_async:
                saver.allocate()  # The memory is pinned while the first steps run.
            while trainer.progress.step < trainer.job.steps:
                with self._profiling(trainer.progress.step + 1):
                    asked = self._step(saver, stragglers)
                    self._save(saver, asked)
                    if asked.stop or asked.pause:
                        return
                    self._snapshot(asked)
                self.stepping_since = time.monotonic()

    def _step(self, saver: Saver, stragglers: Stragglers) -> Requests:
        """Makes one step and reports it. Returns what any rank has asked for."""
        metrics, asked = self.trainer.step(self._requests(saver), self._stop_the_clock)
        self._stop_the_clock()
        self._report_dropped_kernels()
        self._tell(Stepped(metrics))
        for report in stragglers.after_step(self.trainer.paces):
            self._tell(report)
        self._refuse_a_bad_streak()
        if self.snapshots:
            self.snapshots.recent.append(metrics)
        return asked

    def _report_dropped_kernels(self) -> None:
        dropped = self.trainer.fallback.dropped
        if new := {path: why for path, why in dropped.items() if path not in self._reported_drops}:
            self._reported_drops |= new.keys()
            self._tell(KernelsDropped(new))

    @contextmanager
    def _profiling(self, step: int) -> Iterator[None]:
        """Starting and writing a trace take long, so a traced step is never taken for a hang."""
        trainer = self.trainer
        if not self.profiler or step not in trainer.job.config.train.profiled_steps:
            yield
            return
        self._stop_the_clock()
        with self.profiler.tracing(step, trainer.grid):
            trainer.wait_for_all()
            yield
        trainer.wait_for_all()

    def _stop_the_clock(self) -> None:
        self.stepping_since = None

    def _tell(self, report: Report) -> None:
        if self.trainer.grid.rank == 0:
            self.report(report)

    def _requests(self, saver: Saver) -> Requests:
        minutes, snapshots = self.trainer.job.config.checkpoint.every_minutes, self.snapshots
        return self.asked()._replace(
            save=bool(minutes and time.monotonic() - self._saved_at >= 60 * minutes),
            still_writing=saver.is_writing(),
            still_copying=bool(snapshots and snapshots.is_busy()),
            no_snapshot_yet=not (snapshots and snapshots.is_due()),
            snapshot_refused=bool(snapshots and snapshots.refusal),
        )

    def _refuse_a_bad_streak(self) -> None:
        progress, steps = self.trainer.progress, self.trainer.job.steps
        if progress.bad_steps >= (min(2, steps) if progress.step == steps else BAD_STEPS_IN_A_ROW):
            raise TrainingError(
                f"The gradient was not finite in {progress.bad_steps} steps in a row, up to step "
                f"{progress.step}. Lower optim.lr, and resume."
            )

    def _save(self, saver: Saver, asked: Requests) -> None:
        job, progress = self.trainer.job, self.trainer.progress
        every, is_last = job.config.checkpoint.every_steps, progress.step == job.steps
        leaves = is_last or asked.stop or asked.pause
        # With no vault, a checkpoint is the only way to carry the state to the next plan.
        carries = is_last or (asked.pause and not self.snapshots)
        is_its_turn = bool(every and progress.step // every > self._saved_step // every)
        due = asked.save or asked.stop or is_its_turn
        # A store may be down for long. A save then waits its turn, and training does not wait.
        is_busy = job.shelf.may_be_down and (asked.still_writing or saver.is_unsealed)
        due &= asked.stop or not (is_busy or (job.shelf.may_be_down and asked.pause))
        # After a bad step the weights are suspect, and must not push good checkpoints out.
        begins = carries or (due and not progress.bad_steps)
        if not asked.still_writing:
            saver.all_have_written()
        if begins:
            in_background = self.saves_in_background and not leaves
            saver.begin(job.shelf.draft(progress.step, self.attempt), in_background=in_background)
            self._saved_step, self._saved_at = progress.step, time.monotonic()
        elif leaves and not (is_busy and asked.pause):
            saver.finish()

    def _snapshot(self, asked: Requests) -> None:
        if not self.snapshots or asked.still_copying:
            return
        if asked.snapshot_refused:
            if reason := self.snapshots.abandon():
                self._tell(Unprotected(reason))
            return
        if self.snapshots.last and not self._is_protected:
            self._is_protected = True
            self._tell(Protected())
        if not asked.no_snapshot_yet and self.trainer.progress.step < self.trainer.job.steps:
            self.snapshots.take()
            if not self.trainer.stager.is_async:
                # The copy blocks. A rank that waited for it in the next step would seem to hang.
                self.trainer.wait_for_all()
