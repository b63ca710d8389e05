"""A rank's life under one plan: fill the state, then step and save until the end or a stop."""

import time
from collections.abc import Callable
from pathlib import Path

import torch

from orchestrator.engine.job import Job, Ready, Report, Saved, Stepped, TrainingError
from orchestrator.engine.trainer import Requests, Trainer
from orchestrator.state import checkpoint
from strategies.grid import Grid

BAD_STEPS_IN_A_ROW = 5


def train(
    job: Job,
    grid: Grid,
    start: Path | None,
    attempt: str,
    report: Callable[[Report], None],
    should_stop: Callable[[], bool],
) -> None:
    """Only rank 0 reports. Nothing waits for whoever reads the reports."""
    tell = report if grid.rank == 0 else lambda _: None
    trainer = Trainer(job, grid)
    trainer.restore(start)
    _wait_for_all(grid)
    tell(Ready(trainer.progress.step))

    every = job.config.checkpoint
    saved_at = time.monotonic()
    while trainer.progress.step < job.steps:
        minutes = (time.monotonic() - saved_at) / 60
        due = bool(every.every_minutes and minutes >= every.every_minutes)
        metrics, asked = trainer.step(Requests(save=due, stop=should_stop()))
        tell(Stepped(metrics))
        progress = trainer.progress
        is_last = progress.step == job.steps
        if progress.bad_steps >= (min(2, job.steps) if is_last else BAD_STEPS_IN_A_ROW):
            raise TrainingError(
                f"The gradient was not finite in {progress.bad_steps} steps in a row, up to step "
                f"{progress.step}. Lower optim.lr, and resume."
            )
        on_the_step = every.every_steps and progress.step % every.every_steps == 0
        # After a bad step the weights are suspect, and must not push good checkpoints out.
        if is_last or ((asked.save or asked.stop or on_the_step) and not progress.bad_steps):
            tell(_save(trainer, job.shelf.draft(progress.step, attempt)))
            saved_at = time.monotonic()
        if asked.stop:
            return


def _save(trainer: Trainer, draft: Path) -> Saved:
    grid = trainer.grid
    try:
        checkpoint.write_boxes(draft, grid.rank, trainer.boxes(once=True))
        _wait_for_all(grid)
        if grid.rank == 0:
            checkpoint.seal(draft, grid.layout.gpus)
    except OSError as error:
        raise TrainingError(
            f"Cannot write a checkpoint to {draft.parent}: {error.strerror}. "
            "The earlier ones are intact. Make room, and resume."
        ) from None
    return Saved(draft, trainer.progress)


def _wait_for_all(grid: Grid) -> None:
    grid["world"].all_reduce(torch.zeros(1, device=grid.device)).item()
