"""Callbacks on the training loop, and their state in checkpoints and snapshots."""

import json
import shutil

import pytest
import torch

from orchestrator.engine.callbacks import Callback, create_callbacks
from orchestrator.engine.loop import TrainLoop
from orchestrator.engine.trainer import ControlFlags, Trainer
from orchestrator.protocol.errors import TrainingError
from orchestrator.state.manifest import TrainState, read_train_state
from strategies import UserError
from tests.support.ranks import on_ranks
from tests.support.reference import assert_same_curve
from tests.support.runs import Run, layout, random_rows
from tests.support.snapshots import (
    EveryStepSnapshotter,
    merged,
    snapshot_in,
    train_with_snapshots,
)

FORMAT_1_KEYS = {
    *("version", "run", "base_seed", "metadata_crc32", "crc32"),
    *("step", "updates", "loss_scale", "clean_steps", "bad_steps"),
}


class LossHistory(Callback):
    """Keeps every loss, and reports their sum and the calls that this instance has had."""

    def __init__(self):
        self.losses, self.calls = [], []

    def on_start(self, trainer):
        self.calls.append(f"start {trainer.state.step} with {len(self.losses)}")

    def before_step(self, trainer):
        self.calls.append(f"before {trainer.state.step + 1}")

    def after_step(self, trainer, metrics):
        self.losses.append(metrics["loss"])
        metrics |= {"loss_sum": sum(self.losses), "calls": list(self.calls)}

    def state_dict(self):
        return {"losses": self.losses}

    def load_state_dict(self, state):
        self.losses = state["losses"]


class NeedsArgument(Callback):
    def __init__(self, argument):
        pass


class LacksTheTrainer(Callback):
    def after_step(self, metrics):
        pass


class AsInTransformers(Callback):
    def on_step_end(self, args, state, control):
        pass


class NotJson(Callback):
    def state_dict(self):
        return {"seen": {1, 2}}


class AddsATensor(Callback):
    def after_step(self, trainer, metrics):
        metrics["norm"] = torch.ones(())


def test_state_survives_a_checkpoint_a_snapshot_and_a_resize(tmp_path, llama, reference):
    run = Run.create(tmp_path, llama, random_rows(), {"train.callbacks": f"{__name__}:LossHistory"})
    losses = [line["loss"] for line in reference[0]]
    (first,) = run.train(layout(), until=1)
    assert first["calls"] == ["start 0 with 0", "before 1"]
    saved = run.spec.checkpoint_dir.latest()
    assert read_train_state(saved).callbacks == {"LossHistory": {"losses": [first["loss"]]}}

    ranks = train_with_snapshots(run, layout(dp=2, zero=1), saved)
    assert ranks[0].metrics[-1]["calls"] == ["start 1 with 1", "before 2", "before 3"]
    assert ranks[0].metrics[-1]["loss_sum"] == pytest.approx(sum(losses), rel=1e-6)
    live = snapshot_in(merged(*(rank.live for rank in ranks)))
    assert live.state.callbacks["LossHistory"]["losses"] == pytest.approx(losses, rel=1e-6)

    # The snapshot is of step 2. It must not have the loss that was appended after it was taken.
    snapshots = merged(*(rank.snapshots for rank in ranks))
    shutil.rmtree(run.spec.checkpoint_dir.latest())  # Step 3 is saved again.
    (redone,) = train_with_snapshots(run, layout(), snapshots)[0].metrics
    assert redone["calls"] == ["start 2 with 2", "before 3"]
    assert redone["loss_sum"] == pytest.approx(sum(losses), rel=1e-6)


def test_a_stateless_callback_runs_under_cp_and_leaves_the_format_alone(tmp_path, llama, reference):
    run = Run.create(
        tmp_path, llama, random_rows(), {"train.callbacks": ["tests.support.paced:Paced"]}
    )
    metrics = run.train(layout(cp=2))
    assert_same_curve(metrics, reference[0])
    assert min(line["step_seconds"] for line in metrics) >= 0.1
    fields = json.loads((run.spec.checkpoint_dir.latest() / "checkpoint.json").read_text())
    assert fields.keys() == FORMAT_1_KEYS | {"spike_window"} and fields["version"] == 1


def test_a_field_that_a_checkpoint_lacks_gets_its_default(tmp_path):
    first_release = {"version": 1, "run": "a", "step": 7, "updates": 6, "loss_scale": 1.0}
    first_release |= {"clean_steps": 0, "bad_steps": 0}
    (tmp_path / "checkpoint.json").write_text(json.dumps(first_release))
    assert read_train_state(tmp_path) == TrainState(step=7, updates=6)


def _fail_after_the_step(grid, spec, callback, message):
    trainer = Trainer(spec, grid)
    trainer.restore(None)
    snapshotter = EveryStepSnapshotter(trainer)
    with pytest.raises(TrainingError, match=message):
        TrainLoop(trainer, "", [].append, ControlFlags, snapshotter, callbacks=[callback]).run()
    return trainer.state.step, snapshotter.list_live_shards()


@pytest.mark.parametrize(
    ("callback", "message"),
    [
        (NotJson(), r"NotJson.state_dict\(\) must return valid JSON"),
        (AddsATensor(), r"AddsATensor.after_step\(\) must add only JSON values .* Tensor"),
    ],
)
def test_weights_that_are_ahead_of_the_callbacks_are_not_recovered(run, callback, message):
    work = _fail_after_the_step, run.spec, callback, message
    assert on_ranks(layout(), *work, shared=True) == [(1, None)]


@pytest.mark.parametrize(
    ("paths", "message"),
    [
        ([f"{__name__}:NeedsArgument"], "is called with no arguments"),
        ([f"{__name__}:LacksTheTrainer"], r"must be after_step\(self, trainer, metrics\)"),
        ([f"{__name__}:AsInTransformers"], "on_step_end, which is never called"),
        (["__main__:Mine"], "which the workers do not run"),
        (["hooks.py:Mine"], "write hooks:Mine"),
        (["a:B,a:C"], "Write a list in brackets"),
        (["builtins:dict"], "must be a subclass of orchestrator.engine.callbacks.Callback"),
        ([f"{__name__}:LossHistory"] * 2, "two callbacks named LossHistory"),
    ],
)
def test_an_unusable_callback_is_explained(paths, message):
    with pytest.raises(UserError, match=message):
        create_callbacks(paths)


def test_a_bad_path_is_reported_before_the_data_is_tokenised(tmp_path, llama):
    with pytest.raises(UserError, match=r"Cannot import train\.callbacks=nowhere:Class"):
        Run.create(tmp_path, llama, random_rows(), {"train.callbacks": ["nowhere:Class"]})
    assert not (tmp_path / "tokens").exists()
