"""The controller keeps the best step, and stops by patience, whatever fails on a fake cluster."""

from dataclasses import replace
from functools import partial, reduce
from math import inf, nan

import pytest

from orchestrator import Config, Result
from orchestrator.commands.outcome import show_outcome
from orchestrator.controller.best import history_to_resume
from orchestrator.controller.checkpoints import CheckpointManager
from orchestrator.protocol.reports import CheckpointFailed, CheckpointWritten, StepFinished
from orchestrator.record.display import Display
from orchestrator.record.folder import RunFolder
from orchestrator.state.eval_history import EvalHistory
from orchestrator.state.manifest import METADATA, TrainState, read_train_state
from tests.support.fake_cluster import FakeCluster, FakeRun
from tests.support.planning import virtual

LOSSES = dict(enumerate([9, 5, 4, 4.5, 3, 3.5, 3, 4, 5, 1, 1], start=0))
BEST, LAST = 4, 8  # With a patience of 4.


class EvaluatingCluster(FakeCluster):
    """Its ranks evaluate at every step. A best step's save takes two more steps.

    Unlike real ranks, they offer snapshots of the steps after an unsaved best step.
    """

    def train(self, request):
        super().train(request)
        self._writing = []
        if history := request.spec.eval_history:
            self.history = history

    def _make_step(self):
        if faults := self._faults.get(self.step + 1):
            faults.pop(0)()
        if not self.is_running:
            return
        self.snapshot_step = self.step = step = self.step + 1
        self.executed.append(step)
        self.history = self.history.after(step, LOSSES[step])
        self.reports.append(StepFinished(self.metrics(step)))
        state, every = TrainState(step, eval_history=self.history), self.save_every
        is_leaving = self._spec.ends_at(state)
        if is_leaving or state.is_kept_best or (every and step % every == 0):
            self._finish_writing(before=inf)
            self._writing.append(state)
        self._finish_writing(before=inf if is_leaving else step - 1)
        self.is_running = not is_leaving

    def _finish_writing(self, before):
        if self._writing and self._writing[0].step < before:
            state = self._writing.pop()
            staging_dir = self._spec.checkpoint_dir.staging_dir(state.step, self._attempt)
            try:
                self._write(staging_dir)
                self.reports.append(CheckpointWritten(staging_dir, state))
            except OSError:
                self.reports.append(
                    CheckpointFailed(staging_dir, state.step, "", state.is_kept_best)
                )

    def collect_snapshot(self, max_step):
        manifest = super().collect_snapshot(max_step)
        return manifest and replace(
            manifest, state=TrainState(self.step, eval_history=self.history)
        )


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(CheckpointManager, "is_damaged", lambda *_: True)
    run = FakeRun(tmp_path, virtual(2), {"train.patience": 4, "data.eval_fraction": 0.1})
    run.spec = replace(run.spec, eval_tokens=tmp_path)
    run.cluster = EvaluatingCluster(virtual(2), run.clock)
    run.cluster.save_every = 0
    run.new_controller()
    return run


def assert_ends_as_undisturbed(run):
    state = run.run()
    assert (state.is_complete, state.saved_step, state.history.best_step) == (True, LAST, BEST)
    assert BEST in run.saved_steps and max(run.cluster.executed) == LAST
    assert read_train_state(run.spec.checkpoint_dir.latest()).eval_history == state.history


@pytest.mark.parametrize("lose_memory", [False, True])
@pytest.mark.parametrize("step", range(1, LAST + 1))
def test_a_worker_dies_in_any_step(run, step, lose_memory):
    def fail():
        run.cluster.kill_worker(0)
        if lose_memory:
            run.cluster.lose_snapshots()

    run.cluster.before_step(step, fail)
    assert_ends_as_undisturbed(run)
    assert run.events("failure", "cause") == ["worker_died"]
    if not lose_memory:  # Only a snapshot that is later than an unsaved best step is given up.
        assert (len(run.cluster.executed) > LAST) == (step in (4, 6))


@pytest.mark.parametrize("every", [0, 1])
def test_the_save_of_the_best_step_fails(run, every):
    run.cluster.save_every = every
    run.cluster.before_step(BEST + 1, partial(setattr, run.cluster, "is_disk_full", True))
    run.cluster.before_step(
        BEST, lambda: None, partial(setattr, run.cluster, "is_disk_full", False)
    )
    assert_ends_as_undisturbed(run)
    assert run.cluster.executed.count(BEST) == 2 and "cannot be saved" in run.display.text


def test_the_run_falls_back_past_a_corrupt_best_step(run):
    def damage():
        assert run.saved_steps == [2, BEST]
        (run.spec.checkpoint_dir.latest() / METADATA).write_text("")
        run.cluster.kill_worker(0)
        run.cluster.lose_snapshots()

    run.cluster.before_step(7, damage)
    assert_ends_as_undisturbed(run)
    assert len(run.events("damaged", "path")) == 1 and run.cluster.executed.count(BEST) == 2


def test_the_best_step_of_each_recent_checkpoint_stays(run):
    run.cluster.save_every, listed = 1, []
    for step in (6, 8):
        run.cluster.before_step(step, lambda: listed.append(run.saved_steps))
    assert_ends_as_undisturbed(run)
    assert [*listed, run.saved_steps] == [[2, 3, 4], [4, 5, 6], [4, 7, 8]]


def test_a_checkpoint_without_evaluations_gets_a_note(run):
    assert history_to_resume(run.spec)[1] == ""
    (staging_dir := run.spec.checkpoint_dir.staging_dir(3, "old")).mkdir(parents=True)
    (staging_dir / METADATA).write_text("")
    run.spec.checkpoint_dir.commit(staging_dir, TrainState(3))
    assert history_to_resume(run.spec)[1] == "The best step is chosen among the steps after 3."


@pytest.mark.parametrize(
    ("losses", "best_step", "since_best"),
    [([9, 2, 2], 1, 1), ([1, 3, 2], 2, 0), ([9, nan, 2, -inf, nan], 2, 2), ([9, nan], None, 1)],
    ids=["a tie", "the start is lowest", "not finite", "never finite"],
)
def test_which_step_is_the_best(losses, best_step, since_best):
    history = reduce(lambda h, pair: h.after(*pair), enumerate(losses), EvalHistory())
    assert (history.first_loss, history.best_step) == (losses[0], best_step)
    assert history.since_best == since_best


@pytest.mark.parametrize("offset", [0, -8])  # A custom loss may be negative.
def test_the_outcome_says_if_the_export_is_worse_than_the_start(tmp_path, capsys, offset):
    history = EvalHistory().after(0, 4 + offset).after(1, 3 + offset).after(2, 5 + offset)
    result = Result(tmp_path, 2, None, exported_step=2)
    show_outcome(result, history, Config(), RunFolder(tmp_path), Display())
    said = capsys.readouterr().out
    assert "Training helped up to step 1: the held-out loss fell by 25.0%." in said
    assert "step 2, the last. It is worse than the starting model." in said


def test_a_tiny_fall_of_the_loss_is_not_rounded_to_zero(tmp_path, capsys):
    history = EvalHistory().after(0, 4).after(1, 3.9999)
    result = Result(tmp_path, 1, None, exported_step=1)
    show_outcome(result, history, Config(), RunFolder(tmp_path), Display())
    assert "fell by less than 0.1%." in capsys.readouterr().out
