"""These tests truncate or change checkpoints, and fill the disk."""

import os
import re
import resource
import signal
import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from orchestrator import RunFailed, UserError
from orchestrator.cli.main import main
from orchestrator.config.values import with_overrides
from orchestrator.controller.events import SnapshotCollected
from orchestrator.engine.loop import TrainLoop
from orchestrator.engine.snapshotter import Snapshotter
from orchestrator.engine.trainer import ControlFlags, Trainer
from orchestrator.protocol.reports import CheckpointFailed, CheckpointWritten
from orchestrator.record.folder import RunFolder
from orchestrator.state import checkpoint
from orchestrator.state.checkpoint_dir import LocalCheckpointDir
from orchestrator.state.manifest import CorruptCheckpoint, TrainState
from orchestrator.state.shards import TensorShard
from orchestrator.state.snapshot_index import SnapshotManifest, SnapshotVersion
from tests.support.drivers import events, lines_of
from tests.support.fake_cluster import make_controller
from tests.support.ranks import on_ranks
from tests.support.reference import assert_same_weights
from tests.support.runs import Run, layout, random_rows
from tests.support.snapshots import MemorySink


def controller_of(run, saved_step, changes=None):
    """Makes the folder a run, and returns a controller for it that has no cluster."""
    spec = replace(run.spec, config=with_overrides(run.spec.config, changes or {}))
    (folder := RunFolder(run.folder)).metadata["id"] = spec.checkpoint_dir.run_id
    folder.begin(spec.config)
    return make_controller(spec, folder, saved_step=saved_step)[0]


def snapshot_with(metrics):
    """Returns an event that makes the controller log these metrics."""
    version = SnapshotVersion(metrics["step"], 0)
    return SnapshotCollected(SnapshotManifest(version, TrainState(), {}, [metrics]))


def read(folder):
    shard, saved = TensorShard.whole("x", torch.empty(5)), checkpoint.Checkpoint(folder)
    saved.load_into(shard)
    return shard.data.tolist(), saved.state


@pytest.mark.parametrize("name", ["checkpoint.json", ".metadata", "__0_0.distcp"])
def test_any_changed_byte_and_any_cut_is_found_or_does_no_harm(tmp_path, name):
    checkpoint_dir = LocalCheckpointDir(tmp_path, "run", keep=1)
    checkpoint.write_shards(
        staging_dir := checkpoint_dir.staging_dir(1, "a"),
        0,
        [TensorShard.whole("x", torch.arange(5.0))],
    )
    checkpoint.write_metadata(staging_dir, 1)
    saved = checkpoint_dir.commit(staging_dir, TrainState(step=1, updates=1))
    good, found = (saved / name).read_bytes(), 0
    for offset in range(len(good)):
        for bad in (good[:offset], good[:offset] + bytes([good[offset] ^ 1]) + good[offset + 1 :]):
            (saved / name).write_bytes(bad)
            try:
                assert read(saved) == ([0, 1, 2, 3, 4], TrainState(step=1, updates=1)), offset
            except CorruptCheckpoint:
                found += 1
    assert found > len(good)
    (saved / name).unlink()
    with pytest.raises(CorruptCheckpoint, match="step-00000001 is damaged"):
        read(saved)


def test_only_damage_that_the_driver_finds_too_quarantines_a_checkpoint_and_only_once(run):
    controller = controller_of(run, 2)
    run.train(layout(), until=1)
    run.train(layout(), until=2)
    first, second = run.spec.checkpoint_dir.list_complete()
    with pytest.raises(UserError, match="of another model") as other:
        read(second)
    assert not isinstance(other.value, CorruptCheckpoint)
    corruption = CorruptCheckpoint(second, "lost", ("model.model.norm.weight", torch.Size([0])))
    assert not controller.checkpoints.is_damaged(corruption)
    (second / "__0_0.distcp").unlink()
    assert controller.checkpoints.is_damaged(corruption)

    controller.fall_back(corruption)
    assert (controller.state.saved_step, run.spec.checkpoint_dir.list_complete()) == (1, [first])
    assert Path(events(run.folder, "damaged")[0]["path"], ".metadata").exists()
    with pytest.raises(UserError, match="no checkpoint to fall back to"):
        controller_of(run, 1).fall_back(CorruptCheckpoint(first, "lost"))
    run.train(layout(), until=2)
    with pytest.raises(RunFailed, match="Check the disk"):
        controller.fall_back(corruption)


def test_export_falls_back_to_the_previous_checkpoint_and_fails_without_one(run, capsys):
    controller_of(run, 0)
    run.train(layout(), until=1)
    before = run.weights()
    run.train(layout(), until=2)
    first, second = run.spec.checkpoint_dir.list_complete()
    os.truncate(second / "__0_0.distcp", 100)
    assert main(["export", f"run.dir={run.folder}"]) == 0
    assert "step-00000002 is damaged" in (said := capsys.readouterr().out) and "of step 1" in said
    exported = AutoModelForCausalLM.from_pretrained(run.folder / "model").state_dict()
    assert_same_weights(exported, before)
    (first / "checkpoint.json").write_text("")
    assert main(["export", f"run.dir={run.folder}"]) == 2
    assert "step-00000001 is damaged" in capsys.readouterr().err


def _train_while_a_disk_fills(grid, spec, full_rank):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    trainer, reports = Trainer(spec, grid), []
    trainer.restore(None)

    def poll_flags():
        is_full = grid.rank == full_rank and trainer.state.step < 2
        time.sleep(0.3)  # The last save ends meanwhile.
        limit = 20_000 if is_full else resource.RLIM_INFINITY
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
        return ControlFlags()

    TrainLoop(trainer, "a", reports.append, poll_flags, Snapshotter(trainer, MemorySink(), 0)).run()
    return [
        report for report in reports if isinstance(report, CheckpointWritten | CheckpointFailed)
    ]


@pytest.mark.parametrize("full_rank", [0, 1])
def test_training_goes_on_past_a_save_that_fails(tmp_path, llama, reference, full_rank):
    run = Run.create(tmp_path, llama, random_rows(), {"checkpoint.every_steps": 1})
    reports = on_ranks(layout(pp=2), _train_while_a_disk_fills, run.spec, full_rank, cpu=True)[0]
    assert (type(reports[0]), reports[0].step) == (CheckpointFailed, 1)
    run.spec.checkpoint_dir.commit(reports[-1].staging_dir, reports[-1].state)
    assert_same_weights(run.weights(), reference[1])


def test_logs_wait_for_disk_space_and_a_run_fails_at_its_timeout(run):
    controller = controller_of(run, 0)
    staging_dir, line = run.spec.checkpoint_dir.staging_dir(1, "a"), {"step": 1, "loss": 1.0}
    checkpoint.write_shards(staging_dir, 0, [])
    checkpoint.write_metadata(staging_dir, 1)
    files = (
        run.folder / "metrics.jsonl",
        run.folder / "events.jsonl",
        staging_dir / "checkpoint.json",
    )
    for file in files:
        file.symlink_to("/dev/full")
    controller.handle(snapshot_with(line))
    controller.handle(CheckpointWritten(staging_dir, TrainState(step=1)))
    assert (controller.state.saved_step, list(run.spec.checkpoint_dir.folder.iterdir())) == (0, [])
    for file in files[:2]:
        file.unlink()
    controller.handle(snapshot_with(line | {"step": 2}))
    assert lines_of(run.folder / "metrics.jsonl") == [line, line | {"step": 2}]
    assert "No space left" in events(run.folder, "store")[0]["detail"]

    controller = controller_of(run, 0, {"elastic.wait_timeout_s": 0})
    controller.handle(CheckpointFailed(staging_dir, 2, "No space left"))
    assert re.search(r"Step 2 cannot be saved.*wait_timeout_s=0", controller.state.error.message)
