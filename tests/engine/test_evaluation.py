"""These tests cover the held-out loss of each source, and the save of the best step."""

import errno
from dataclasses import replace
from unittest.mock import patch

import pytest

from orchestrator.commands.setup.eval_spec import spec_of_model
from orchestrator.config.values import build
from orchestrator.data.sequences import PackedDataset
from orchestrator.engine.callbacks import Callback
from orchestrator.engine.checkpointer import AsyncCheckpointer
from orchestrator.engine.evaluation import evaluate_weights
from orchestrator.engine.loop import TrainLoop
from orchestrator.engine.trainer import ControlFlags, Trainer
from orchestrator.protocol.reports import CheckpointFailed, CheckpointWritten
from orchestrator.record.display import Display
from orchestrator.state import checkpoint
from orchestrator.state.eval_history import EvalHistory
from tests.support.overfitting import held_out_loss
from tests.support.ranks import on_ranks
from tests.support.reference import TOLERANCE
from tests.support.runs import Run, layout, random_rows, save_rows
from tests.support.snapshots import EveryStepSnapshotter


@pytest.mark.parametrize("eval_fraction", [None, 0.5])
def test_each_source_has_its_own_loss_although_rows_are_packed(tmp_path, llama, eval_fraction):
    rows = random_rows([3, 20, 9, 4, 7, 5, 13, 2, 6, 11])
    sources = {tmp_path / "a.jsonl": rows[:4], tmp_path / "b.jsonl": rows[4:]}
    keys = {"data.path": [str(save_rows(*source)) for source in sources.items()]}
    keys |= {"model.path": str(llama), "data.eval_fraction": eval_fraction, "data.seq_len": 24}
    keys |= {"train.precision": "fp32", "train.global_batch": 2}
    (scratch := tmp_path / "scratch").mkdir()
    spec, _ = spec_of_model(build(keys), scratch, Display(quiet=True))
    assert PackedDataset(spec.eval_tokens, for_eval=True).is_packed and not spec.optimizer.slots

    found = on_ranks(layout(dp=2, pp=2, zero=3), evaluate_weights, spec, None, shared=True)[0]
    held_out = {str(p): own[len(own) // 2 if eval_fraction else 0 :] for p, own in sources.items()}
    expected = {path: held_out_loss(llama, own) for path, own in held_out.items()}
    assert found["eval_loss_by_source"] == pytest.approx(expected, abs=TOLERANCE)
    together = held_out_loss(llama, [row for own in held_out.values() for row in own])
    assert found["eval_loss"] == pytest.approx(together, abs=TOLERANCE)


class _Watcher(Callback):
    """Records, before each step, the newest snapshot and whether the live state is offered."""

    def __init__(self, snapshotter, reports):
        self.snapshotter, self.reports, self.seen = snapshotter, reports, []

    def before_step(self, trainer):
        self.snapshotter.wait_until_sent()
        last, live = self.snapshotter.last, self.snapshotter.list_live_shards()
        is_written = any(isinstance(report, CheckpointWritten) for report in self.reports)
        self.seen.append(
            (max(last.step if last else 0, live.version.step if live else 0), is_written)
        )


def _train_past_the_best_step(grid, spec, fails):
    def write(*args, original=checkpoint.write_shards):
        if fails and grid.rank == 1:
            raise OSError(errno.ENOSPC, "No space left")
        original(*args)

    trainer, reports = Trainer(spec, grid), []
    trainer.restore(None)
    watcher = _Watcher(snapshotter := EveryStepSnapshotter(trainer), reports)
    loop = TrainLoop(
        trainer, "test", reports.append, ControlFlags, snapshotter, callbacks=[watcher]
    )
    # Each step waits for the write in the background, so that the test does not depend on timing.
    waiting = patch.object(AsyncCheckpointer, "is_writing", lambda self: bool(self._wait()))
    with waiting, patch.object(checkpoint, "write_shards", write):
        loop.run()
    return watcher.seen, reports


@pytest.mark.parametrize("fails", [False, True])
def test_no_later_state_is_offered_until_the_best_step_is_written(tmp_path, llama, fails):
    """With a learning rate of 0 all losses are equal, so the first evaluation is the best."""
    keys = {"optim.lr": 0, "train.steps": 7, "train.eval_every_steps": 2, "train.global_batch": 2}
    keys |= {"data.eval_fraction": 0.1, "checkpoint.keep_best": True}
    spec = Run.create(tmp_path, llama, random_rows(), keys).spec
    spec = replace(spec, eval_history=EvalHistory(keeps_best=True))
    (seen, reports), _ = on_ranks(layout(dp=2), _train_past_the_best_step, spec, fails)
    assert seen[2:4] == [(2, False)] * 2
    assert all(step <= 2 or is_written for step, is_written in seen)
    assert seen[-1] == ((2, False) if fails else (6, True))
    failed = [(r.step, r.is_best) for r in reports if isinstance(r, CheckpointFailed)]
    assert failed == ([(2, True), (7, False)] if fails else [])
