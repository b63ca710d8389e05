"""Checkpoints that are cut short or changed, and a disk that is full."""

import os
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
from orchestrator.config.values import changed
from orchestrator.control.journal import Journal
from orchestrator.engine.job import Saved, Unsaved
from orchestrator.engine.loop import Loop
from orchestrator.engine.snapshots import Snapshots
from orchestrator.engine.trainer import Requests, Trainer
from orchestrator.record.display import Display
from orchestrator.record.folder import RunFolder
from orchestrator.state import checkpoint
from orchestrator.state.boxes import Box
from orchestrator.state.manifest import Damaged, Progress
from orchestrator.state.shelf import Shelf
from tests.engine.test_recovery import ListVault
from tests.support.drivers import events, lines_of
from tests.support.ranks import on_ranks
from tests.support.reference import assert_same_weights
from tests.support.runs import Run, layout, random_rows


def journal_of(run, saved, changes=None):
    job = replace(run.job, config=changed(run.job.config, changes or {}))
    (folder := RunFolder(run.folder)).facts["id"] = job.shelf.run_id
    folder.begin(job.config)
    return Journal(folder, Display(quiet=True), job, saved, 0.0)


def read(folder):
    box, saved = Box.whole("x", torch.empty(5)), checkpoint.Checkpoint(folder)
    saved.fill(box)
    return box.data.tolist(), saved.progress


@pytest.mark.parametrize("name", ["checkpoint.json", ".metadata", "__0_0.distcp"])
def test_any_changed_byte_and_any_cut_is_found_or_does_no_harm(tmp_path, name):
    shelf = Shelf(tmp_path, "run", keep=1)
    checkpoint.write_boxes(draft := shelf.draft(1, "a"), 0, [Box.whole("x", torch.arange(5.0))])
    checkpoint.seal(draft, 1)
    saved = shelf.publish(draft, Progress(step=1, updates=1))
    good, found = (saved / name).read_bytes(), 0
    for at in range(len(good)):
        for bad in (good[:at], good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :]):
            (saved / name).write_bytes(bad)
            try:
                assert read(saved) == ([0, 1, 2, 3, 4], Progress(step=1, updates=1)), at
            except Damaged:
                found += 1
    assert found > len(good)
    (saved / name).unlink()
    with pytest.raises(Damaged, match="step-00000001 is damaged"):
        read(saved)


def test_only_damage_that_the_driver_finds_too_sets_a_checkpoint_aside_and_only_once(run):
    journal = journal_of(run, 2)
    run.train(layout(), until=1)
    run.train(layout(), until=2)
    first, second = run.job.shelf.whole()
    with pytest.raises(UserError, match="of another model") as other:
        read(second)
    assert not isinstance(other.value, Damaged)
    damage = Damaged(second, "lost", ("model.model.norm.weight", torch.Size([0])))
    assert not checkpoint.Checkpoint.confirms(damage)
    (second / "__0_0.distcp").unlink()
    assert checkpoint.Checkpoint.confirms(damage)

    journal.saves.go_back_from(damage)
    assert (journal.saves.step, run.job.shelf.whole()) == (1, [first])
    assert Path(events(run.folder, "damaged")[0]["path"], ".metadata").exists()
    with pytest.raises(UserError, match="none to use in its place"):
        journal.saves.go_back_from(Damaged(first, "lost"))
    run.train(layout(), until=2)
    with pytest.raises(RunFailed, match="Check the disk"):
        journal.saves.go_back_from(damage)


def test_export_takes_the_one_before_and_refuses_the_only_one(run, capsys):
    journal_of(run, 0)
    run.train(layout(), until=1)
    before = run.weights()
    run.train(layout(), until=2)
    first, second = run.job.shelf.whole()
    os.truncate(second / "__0_0.distcp", 100)
    assert main(["export", f"run.dir={run.folder}"]) == 0
    assert "step-00000002 is damaged" in (said := capsys.readouterr().out) and "of step 1" in said
    exported = AutoModelForCausalLM.from_pretrained(run.folder / "model").state_dict()
    assert_same_weights(exported, before)
    (first / "checkpoint.json").write_text("")
    assert main(["export", f"run.dir={run.folder}"]) == 2
    assert "step-00000001 is damaged" in capsys.readouterr().err


def _train_while_a_disk_fills(grid, job, full):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    trainer, reports = Trainer(job, grid), []
    trainer.restore(None)

    def asked():
        is_full = grid.rank == full and trainer.progress.step < 2
        time.sleep(0.3)  # for the last save to end
        limit = 20_000 if is_full else resource.RLIM_INFINITY
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
        return Requests()

    Loop(trainer, "a", reports.append, asked, Snapshots(trainer, ListVault(), 0)).run()
    return [report for report in reports if isinstance(report, Saved | Unsaved)]


@pytest.mark.parametrize("full", [0, 1])
def test_training_goes_on_past_a_save_that_fails(tmp_path, llama, reference, full):
    run = Run.create(tmp_path, llama, random_rows(), {"checkpoint.every_steps": 1})
    reports = on_ranks(layout(pp=2), _train_while_a_disk_fills, run.job, full, cpu=True)[0]
    assert (type(reports[0]), reports[0].step) == (Unsaved, 1)
    run.job.shelf.publish(reports[-1].draft, reports[-1].progress)
    assert_same_weights(run.weights(), reference[1])


def test_the_logs_wait_for_room_and_a_run_fails_once_it_has_waited_for_long_enough(run):
    journal = journal_of(run, 0)
    draft, line = run.job.shelf.draft(1, "a"), {"step": 1, "loss": 1.0}
    checkpoint.write_boxes(draft, 0, [])
    checkpoint.seal(draft, 1)
    files = run.folder / "metrics.jsonl", run.folder / "events.jsonl", draft / "checkpoint.json"
    for file in files:
        file.symlink_to("/dev/full")
    journal.catch_up([line])
    journal.saves.publish(Saved(draft, Progress(step=1)))
    assert (journal.saves.step, list(run.job.shelf.folder.iterdir())) == (0, [])
    for file in files[:2]:
        file.unlink()
    journal.catch_up([line | {"step": 2}])
    assert lines_of(run.folder / "metrics.jsonl") == [line, line | {"step": 2}]
    assert "No space left" in events(run.folder, "store")[0]["detail"]

    impatient = journal_of(run, 0, {"elastic.wait_timeout_s": 0})
    with pytest.raises(RunFailed, match=r"Step 2 cannot be saved.*wait_timeout_s=0"):
        impatient.saves.failed(Unsaved(draft, 2, "No space left"))
