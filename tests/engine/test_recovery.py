"""Snapshots, background checkpoints and stragglers, with lists in the holders' place."""

import os
import time
from dataclasses import replace

import pytest
import torch

from orchestrator.engine import optimizer, snapshots
from orchestrator.engine.job import Halted, LastSave, Saved, Stepped, Straggling
from orchestrator.engine.loop import Loop
from orchestrator.engine.snapshots import Snapshots
from orchestrator.engine.trainer import Requests, Trainer
from orchestrator.state import checkpoint, snapshot
from orchestrator.state.ledger import newest_whole
from orchestrator.state.snapshot import Snapshot
from tests.support.ranks import on_ranks
from tests.support.reference import assert_same_curve, assert_same_weights, single_process
from tests.support.runs import Run, layout, random_rows


class ListVault:
    def __init__(self):
        self.kept = {}

    def keep(self, part, arrays, oldest):
        if oldest:
            self.kept = {name: kept for name, kept in self.kept.items() if kept[0].moment >= oldest}
        self.kept[part.name] = part, [array.copy() for array in arrays]

    def is_busy(self):
        return False


def _fetch_from(kept):
    def fetch(wanted):
        arrays = [kept[place.part][1][place.number][slices] for place, slices in wanted]
        assert len(arrays) == 1 or sum(a.nbytes for a in arrays) <= snapshot.BATCH_BYTES
        return arrays

    return fetch


def whole_of(kept):
    return newest_whole([("here", part) for part, _ in kept.values()], recorded=99)


def _train(grid, job, kept, until):
    """Returns its metrics, its snapshots and, as after a failure, every box that it has."""
    snapshot.BATCH_BYTES = 40_000
    snapshots.SHARE_OF_TIME[grid.device.type] = float("inf")
    trainer, reports = Trainer(job, grid), []
    trainer.restore(Snapshot(whole_of(kept), _fetch_from(kept)) if kept else None)
    own = Snapshots(trainer, ListVault(), generation=0)
    if own._host_copy:  # A GPU takes no snapshot until this memory is pinned.
        own._host_copy.boxes()

    def asked():
        own.wait_until_sent()  # A GPU would otherwise skip a snapshot while the last is on its way.
        return Requests(pause=trainer.progress.step + 1 == until)

    Loop(trainer, "", reports.append, asked, own).run()
    earlier, own.vault = own.vault.kept, ListVault()
    own.hand_over(range(len(own.offer().extents)))
    metrics = [report.metrics for report in reports if isinstance(report, Stepped)]
    return metrics, earlier, own.vault.kept


def joined(*vaults):
    return {name: kept for vault in vaults for name, kept in vault.items()}


def test_state_streams_through_memory_into_any_layout(tmp_path, llama):
    """Adam's moments and count, the schedule and fp16's loss scale go with it."""
    settings = {"train.steps": 4, "optim.schedule": "cosine", "train.precision": "fp16"}
    run = Run.create(tmp_path, llama, random_rows(), settings)
    calm = on_ranks(layout(), _train, run.job, {}, 4)[0][0]
    ranks = on_ranks(layout(dp=2, pp=2, zero=1), _train, run.job, {}, 3)
    taken = joined(*(earlier for _, earlier, _ in ranks))
    assert sorted({part.moment.step for part, _ in taken.values()}) == [1, 2]
    assert max(sum(a.nbytes for a in arrays) for _, arrays in taken.values()) <= 40_000

    # With one rank's boxes gone, the newest whole step is the last snapshot's.
    left = joined(taken, *(live for _, _, live in ranks[1:]))
    assert whole_of(joined(left, ranks[0][2])).moment.step == 3
    assert whole_of(left).progress == replace(whole_of(left).progress, step=2, updates=2)
    assert whole_of(left).progress.loss_scale == calm[2]["loss_scale"] > 1
    redone = on_ranks(layout(tp=2, zero=3, offload="cpu"), _train, run.job, left, 4)[0][0]
    assert_same_curve(redone, calm[2:], 2e-3, ["step", "loss", "lr", "loss_scale"])


def test_any_replica_of_ddp_has_the_whole_state(run, reference):
    ranks = on_ranks(layout(dp=2), _train, run.job, {}, 2)
    rest = on_ranks(layout(pp=2), _train, run.job, ranks[1][2], 3)[0][0]
    assert_same_curve(ranks[0][0] + rest, reference[0])


def test_a_moment_whose_metrics_were_lost_does_not_count(run):
    (part, _), *others = on_ranks(layout(), _train, run.job, {}, 2)[0][2].values()
    parts = [("here", replace(p, recent=p.recent[1:])) for p in (part, *(p for p, _ in others))]
    assert newest_whole(parts, recorded=1) and not newest_whole(parts, recorded=0)


def _interrupted(grid, job):
    halted = []
    trainer = Trainer(job, grid, lambda: bool(halted))
    trainer.restore(None)
    own, before = Snapshots(trainer, ListVault(), 0), [b.data.clone() for b in trainer.boxes()]
    halted.append(True)
    with pytest.raises(Halted):
        trainer.step(Requests())
    assert all(map(torch.equal, before, (box.data for box in trainer.boxes())))
    assert own.offer().moment.step == 0

    halted.clear()
    optimizer.adamw = lambda *_, **__: 1 / 0
    with pytest.raises(ZeroDivisionError):
        trainer.step(Requests())
    return own.offer()


def test_a_halted_step_changes_nothing_and_a_broken_update_offers_nothing(run):
    assert on_ranks(layout(), _interrupted, run.job) == [None]


def _write_only_after_the_next_step(_grid):
    write, step, steps = checkpoint.write_boxes, Trainer.step, []

    def counted(*args):
        steps.append(step(*args))
        return steps[-1]

    def late(folder, rank, boxes):
        deadline = time.monotonic() + 60
        while folder.name.endswith("-2") and len(steps) < 3:
            assert time.monotonic() < deadline, "training waits for the checkpoint"
            time.sleep(0.01)
        write(folder, rank, boxes)

    Trainer.step, checkpoint.write_boxes = counted, late


def test_a_checkpoint_that_is_written_during_the_next_step_holds_exactly_its_own(tmp_path, llama):
    run = Run.create(tmp_path, llama, random_rows(), {"checkpoint.every_steps": 2})
    run.train(layout(dp=2, zero=1), before=_write_only_after_the_next_step)
    run.job.shelf.newest().rename(tmp_path / "out of the way")
    assert_same_weights(run.weights(), single_process(llama, random_rows(), steps=2)[1])


def _saves_after(grid, job, last_save):
    trainer, reports = Trainer(job, grid), []
    trainer.restore(job.shelf.newest())
    Loop(
        trainer, f"after{last_save}", reports.append, Requests, None, True, LastSave(last_save, 0)
    ).run()
    return [report.progress.step for report in reports if isinstance(report, Saved)]


def test_a_save_that_an_earlier_plan_lost_is_made_at_the_next_step(tmp_path, llama):
    settings = {"train.steps": 7, "checkpoint.every_steps": 3}
    run = Run.create(tmp_path, llama, random_rows([4] * 11), settings)
    run.train(layout(), until=3)
    assert on_ranks(layout(), _saves_after, run.job, 3) == [[6, 7]]
    assert on_ranks(layout(), _saves_after, run.job, 0) == [[4, 6, 7]]


def _die_in_the_save(grid):
    write = checkpoint.write_boxes

    def half(folder, rank, boxes):
        write(folder, rank, [next(iter(boxes))])
        os._exit(1)

    checkpoint.write_boxes = half if grid.rank else write


def test_a_kill_in_mid_save_leaves_the_checkpoint_before(run, reference):
    metrics = run.train(layout(), until=1)
    with pytest.raises((EOFError, RuntimeError)):
        run.train(layout(pp=2), before=_die_in_the_save, cpu=True)
    assert run.job.shelf.newest().name == "step-00000001"
    run.job.shelf.discard_drafts()
    assert_same_curve(metrics + run.train(layout()), reference[0])


def _with_a_slow_rank(grid, job):
    trainer, reports = Trainer(job, grid), []
    trainer.restore(None)
    if grid.rank == 1:
        trainer.stages[0].layers[0].mlp.register_forward_hook(lambda *_: time.sleep(0.1))
    Loop(trainer, "", reports.append, Requests).run()
    return [report.rank for report in reports if isinstance(report, Straggling)]


def test_a_straggler_is_named_once(tmp_path, llama):
    run = Run.create(
        tmp_path, llama, random_rows([4, 5]), {"train.steps": 25, "train.global_batch": 2}
    )
    assert on_ranks(layout(dp=2), _with_a_slow_rank, run.job, cpu=True)[0] == [1]
