"""Snapshots, background checkpoints and stragglers, without Ray."""

import os
import threading
import time
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch

from orchestrator.engine.callbacks import Callback
from orchestrator.engine.loop import TrainLoop
from orchestrator.engine.trainer import ControlFlags, Trainer
from orchestrator.protocol.errors import GenerationCancelled
from orchestrator.protocol.reports import CheckpointWritten, StragglerDetected
from orchestrator.protocol.spec import LastSave
from orchestrator.state import checkpoint
from orchestrator.state.snapshot_index import latest_complete
from tests.support.ranks import on_ranks
from tests.support.reference import assert_same_curve, assert_same_weights, single_process
from tests.support.runs import Run, layout, random_rows
from tests.support.snapshots import EveryStepSnapshotter, manifest_in, merged, train_with_snapshots

SMALL_BATCH_BYTES = 40_000
"""With this limit, the test model's state takes many chunks."""


def _train(run, layout, origin=None, until=None):
    return train_with_snapshots(run, layout, origin, until, SMALL_BATCH_BYTES)


def test_state_streams_through_memory_into_any_layout(tmp_path, llama):
    """The state includes Adam's moments and count, the schedule, and fp16's loss scale."""
    settings = {"train.steps": 4, "optim.schedule": "cosine", "train.precision": "fp16"}
    undisturbed, run = (Run.create(tmp_path / n, llama, random_rows(), settings) for n in "ab")
    expected = undisturbed.train(layout())
    ranks = _train(run, layout(dp=2, pp=2, zero=1), until=3)
    snapshots = merged(*(rank.snapshots for rank in ranks))
    assert sorted({chunk.version.step for chunk, _ in snapshots.values()}) == [1, 2]
    sizes = [sum(array.nbytes for array in arrays) for _, arrays in snapshots.values()]
    assert max(sizes) <= SMALL_BATCH_BYTES

    # Without rank 0's live shards, the newest complete state is the last snapshot.
    surviving = merged(snapshots, *(rank.live for rank in ranks[1:]))
    assert manifest_in(merged(surviving, ranks[0].live)).version.step == 3
    state = manifest_in(surviving).state
    assert (state.step, state.updates) == (2, 2)
    assert state.loss_scale == expected[2]["loss_scale"] > 1
    redone = _train(run, layout(tp=2, zero=3, offload="cpu"), surviving)[0].metrics
    assert_same_curve(redone, expected[2:], 2e-3, ["step", "loss", "lr", "loss_scale"])


def test_any_replica_of_ddp_has_the_whole_state(run, reference):
    first, second = _train(run, layout(dp=2), until=2)
    rest = _train(run, layout(pp=2), second.live)[0].metrics
    assert_same_curve(first.metrics + rest, reference[0])


def test_a_snapshot_that_would_leave_a_gap_in_the_metrics_is_skipped(run):
    (rank,) = _train(run, layout(), until=2)
    chunks = [("here", replace(chunk, recent=chunk.recent[1:])) for chunk, _ in rank.live.values()]
    assert latest_complete(chunks, recorded=1) and not latest_complete(chunks, recorded=0)


def _interrupt_two_steps(grid, spec):
    cancelled = threading.Event()
    trainer = Trainer(spec, grid, cancelled.is_set)
    trainer.restore(None)
    snapshotter = EveryStepSnapshotter(trainer)
    before = [shard.data.clone() for shard in trainer.state_shards()]
    cancelled.set()
    with pytest.raises(GenerationCancelled):
        trainer.step(ControlFlags())
    assert all(map(torch.equal, before, (shard.data for shard in trainer.state_shards())))
    assert snapshotter.list_live_shards().version.step == 0

    cancelled.clear()
    trainer.optimizer.update = lambda _group: 1 / 0
    with pytest.raises(ZeroDivisionError):
        trainer.step(ControlFlags())
    return snapshotter.list_live_shards()


def test_a_cancelled_step_changes_nothing_and_a_failed_update_leaves_no_live_state(run):
    assert on_ranks(layout(), _interrupt_two_steps, run.spec, shared=True) == [None]


def _run_loop(grid, spec, origin=None, attempt="a", **options):
    trainer, reports = Trainer(spec, grid), []
    trainer.restore(origin)
    TrainLoop(trainer, attempt, reports.append, ControlFlags, **options).run()
    return reports


def _write_step_2_after_step_3(grid, spec):
    write, step_3_done, delayed = checkpoint.write_shards, threading.Event(), []

    class Signal(Callback):
        def after_step(self, trainer, metrics):
            if metrics["step"] == 3:
                step_3_done.set()

    def write_late(folder, rank, shards):
        if folder.name.endswith("-2"):
            delayed.append(step_3_done.wait(60))
        write(folder, rank, shards)

    with patch.object(checkpoint, "write_shards", write_late):
        reports = _run_loop(grid, spec, callbacks=[Signal()])
    assert delayed == [True], "training must not wait for the checkpoint"
    return [report for report in reports if isinstance(report, CheckpointWritten)]


def test_a_checkpoint_that_is_written_during_the_next_step_holds_its_own_step(tmp_path, llama):
    run = Run.create(tmp_path, llama, random_rows(), {"checkpoint.every_steps": 2})
    saved, _ = on_ranks(layout(dp=2, zero=1), _write_step_2_after_step_3, run.spec, shared=True)[0]
    run.spec.checkpoint_dir.commit(saved.staging_dir, saved.state)
    assert_same_weights(run.weights(), single_process(llama, random_rows(), steps=2)[1])


def _saved_steps(grid, spec, last_saved_step):
    origin, last_save = spec.checkpoint_dir.latest(), LastSave(last_saved_step, 0)
    reports = _run_loop(grid, spec, origin, f"after{last_saved_step}", last_save=last_save)
    return [report.state.step for report in reports if isinstance(report, CheckpointWritten)]


def test_an_interrupted_save_is_repeated_at_the_next_step(tmp_path, llama):
    settings = {"train.steps": 7, "checkpoint.every_steps": 3, "train.global_batch": 1}
    run = Run.create(tmp_path, llama, random_rows([4]), settings)
    run.train(layout(), until=3)
    assert on_ranks(layout(), _saved_steps, run.spec, 3, shared=True) == [[6, 7]]
    assert on_ranks(layout(), _saved_steps, run.spec, 0, shared=True) == [[4, 6, 7]]


def _die_during_the_save(grid):
    write = checkpoint.write_shards

    def write_one_shard_and_die(folder, rank, shards):
        write(folder, rank, [next(iter(shards))])
        os._exit(1)

    if grid.rank == 1:
        checkpoint.write_shards = write_one_shard_and_die


def test_a_kill_during_a_save_leaves_the_previous_checkpoint(run, reference):
    metrics = run.train(layout(), until=1)
    with pytest.raises((EOFError, RuntimeError)):
        run.train(layout(pp=2), until=2, before=_die_during_the_save, cpu=True)
    assert run.spec.checkpoint_dir.latest().name == "step-00000001"
    run.spec.checkpoint_dir.discard_staging_dirs()
    assert_same_curve(metrics + run.train(layout()), reference[0])


class SlowRankOne(Callback):
    def on_start(self, trainer):
        if trainer.grid.rank == 1:
            trainer.stages[0].layers[0].mlp.register_forward_hook(lambda *_: time.sleep(0.1))


def _stragglers(grid, spec):
    reports = _run_loop(grid, spec, callbacks=[SlowRankOne()])
    return [report.rank for report in reports if isinstance(report, StragglerDetected)]


def test_a_straggler_is_reported_once(tmp_path, llama):
    settings = {"train.steps": 25, "train.global_batch": 2}
    run = Run.create(tmp_path, llama, random_rows([4, 5]), settings)
    assert on_ranks(layout(dp=2), _stragglers, run.spec, cpu=True, shared=True)[0] == [1]
