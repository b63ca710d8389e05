"""Workers and stores save without a driver, and later commands publish what they have sealed."""

import json
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from unittest.mock import Mock

import pytest
import torch
from transformers import AutoModelForCausalLM

from orchestrator.cli.main import main
from orchestrator.cluster import lease, orphans
from orchestrator.cluster.lease import Silence
from orchestrator.controller.drafts import WAITING, publish_drafts
from orchestrator.engine.loop import TrainLoop
from orchestrator.engine.trainer import ControlFlags, Trainer
from orchestrator.protocol.guards import StateSpoiled
from orchestrator.protocol.reports import CheckpointWritten
from orchestrator.protocol.unlogged import lines_of_metrics, lines_of_reports
from orchestrator.record.folder import RunFolder
from orchestrator.record.samples import read_samples
from orchestrator.state import drafts, joint_save, save_board
from orchestrator.state.checkpoint import Checkpoint, write_single_process
from orchestrator.state.checkpoint_dir import SEAL, LocalCheckpointDir, make_folder, step_of
from orchestrator.state.drafts import Seal
from orchestrator.state.eval_history import EvalHistory
from orchestrator.state.joint_save import STORE, WORKER, JointSave
from orchestrator.state.manifest import METADATA, TrainState, read_manifest
from orchestrator.state.save_board import SaveBoard
from orchestrator.state.shards import TensorShard
from orchestrator.state.snapshot import Snapshot
from tests.support.drivers import wait_until
from tests.support.fake_cluster import RecordingDisplay
from tests.support.ranks import on_ranks
from tests.support.reference import assert_same_curve, assert_same_weights
from tests.support.runs import Run, layout, random_rows, save_rows
from tests.support.s3 import serving_s3
from tests.support.snapshots import merged, train_with_snapshots


@pytest.fixture(scope="module")
def s3():
    with serving_s3():
        yield


class Saved:
    """This is a run's folder and its checkpoints, which hold one tensor that equals the step."""

    def __init__(self, path, url):
        self.folder, self.display = RunFolder(path), RecordingDisplay()
        self.dir = LocalCheckpointDir.at(url or str(path / "checkpoints"), "run", keep=2)

    def write(self, step, attempt="a"):
        shard = TensorShard.whole("x", torch.full((2,), float(step)))
        write_single_process(staging_dir := self.dir.staging_dir(step, attempt), [shard])
        return staging_dir

    def seal(self, step, epoch=1, state=None, **fields):
        lines = lines_of_metrics({"step": n, "loss": 1 / n} for n in range(1, step + 3))
        staging_dir, seal = self.write(step, "b"), Seal(epoch, lines=lines, **fields)
        drafts.seal(replace(self.dir, base_seed=7), staging_dir, state or TrainState(step), seal)
        return staging_dir

    def publish(self):
        """Does what a new driver does, and returns the steps of the checkpoints."""
        publish_drafts(self.folder, self.dir, self.display)
        self.dir.discard_staging_dirs()
        assert not self.dir.staged_files("*", SEAL)
        for path in self.dir.list_complete():
            Checkpoint(path).load_into(shard := TensorShard.whole("x", torch.empty(2)))
            assert shard.data.tolist() == [step_of(path)] * 2
        return [step_of(path) for path in self.dir.list_complete()]

    def logged(self, name="metrics.jsonl"):
        return [line["step"] for line in self.folder.lines(name)]


@pytest.fixture(params=["folder", "s3"])
def url(request):
    if request.param == "s3":
        request.getfixturevalue("s3")
        return f"s3://bucket/{uuid.uuid4().hex}"
    return None


@pytest.fixture
def saved(tmp_path, url):
    saved = Saved(tmp_path, url)
    saved.dir.commit(saved.write(2), TrainState(2))
    for step in (1, 2, 3):
        saved.folder.metrics({"step": step})
    return saved


def test_drafts_are_published_in_order_after_the_metrics_are_complete(saved, monkeypatch):
    commit = type(saved.dir).commit

    def checking_commit(self, staging_dir, state):
        assert saved.logged() == list(range(1, state.step + 1))
        return commit(self, staging_dir, state)

    monkeypatch.setattr(type(saved.dir), "commit", checking_commit)
    saved.seal(10, checked_step=9), saved.seal(9, checked_step=9), saved.seal(2)
    saved.write(11)  # Nobody has sealed this one.
    assert saved.publish() == saved.publish() == saved.logged("events.jsonl") == [9, 10]
    manifest = read_manifest(saved.dir.latest())
    assert (manifest["base_seed"], manifest["good_step"]) == (7, 9)
    assert not saved.dir.staged_files("a", "*")


@pytest.mark.parametrize("name", ["__0_0.distcp", METADATA, "checkpoint.json", SEAL])
def test_a_draft_with_a_file_that_is_cut_short_gives_way_to_the_one_before(saved, name):
    saved.seal(4)
    file = saved.seal(5) / name
    file.write_bytes(file.read_bytes()[:-2])
    publish_drafts(saved.folder, saved.dir, saved.display)
    assert list(map(step_of, saved.dir.list_complete())) == [2, 4]
    assert saved.logged() == [1, 2, 3, 4]
    assert ("It is not used" in saved.display.text) == (name != SEAL)


def test_an_old_epochs_draft_does_not_override_a_later_drivers_work(saved):
    saved.folder.event(2, "plan", epoch=2)
    saved.seal(9, epoch=1), saved.seal(4, epoch=2)
    assert saved.publish() == [2, 4] and saved.logged() == [1, 2, 3, 4]


def test_a_draft_that_would_lose_the_best_step_is_not_used(saved):
    history = EvalHistory(best_step=3, best_loss=1.0, keeps_best=True)
    saved.seal(4, state=TrainState(4, eval_history=history))
    assert saved.publish() == [2]
    for step in (3, 4):
        saved.seal(step, state=TrainState(step, eval_history=history))
    assert saved.publish()[-2:] == [3, 4]


def test_wrong_numbers_without_a_driver_take_the_run_back_to_the_last_good_step(saved):
    saved.dir.commit(saved.write(3), TrainState(3, good_step=2))
    saved.seal(5)
    make_folder(staging_dir := saved.dir.staging_dir(6, "spoiled"))
    lines = lines_of_reports([StateSpoiled(6, "audit", (1,))], None)
    drafts.write_seal(staging_dir, Seal(1, 6, lines=lines, is_spoiled=True))
    assert saved.publish() == [2]
    assert [e["kind"] for e in saved.folder.lines("events.jsonl")] == ["corruption", "rollback"]


def test_a_new_driver_waits_for_an_actor_that_saves_and_not_for_a_dead_one(saved, monkeypatch):
    with ThreadPoolExecutor() as pool, SaveBoard(saved.dir, 1, WORKER) as board:
        publishing = pool.submit(saved.publish)
        wait_until(lambda: WAITING in saved.display.text, "it waits")
        saved.seal(5)
    assert publishing.result() == [2, 5]
    monkeypatch.setattr(save_board, "DEAD_SECONDS", 0.1)
    make_folder(board.folder)
    (board.folder / "worker-dead.3.busy.beat").write_bytes(b"")
    assert saved.publish() == [2, 5] and not saved.dir.staged_files("board*", "*")


def test_a_rank_that_saves_among_thousands_seldom_lists_the_board(tmp_path, monkeypatch):
    board = SaveBoard(LocalCheckpointDir.at(str(tmp_path), "run"), 1, WORKER)
    make_folder(board.folder)
    for number in range(4096):
        (board.folder / f"worker-{number}.0.busy.beat").touch()
    runtime, now = Mock(is_training=True), [0.0]

    def sleep(seconds):
        now[0] += seconds
        runtime.is_training = now[0] < 5

    for module in (orphans, save_board):
        monkeypatch.setattr(module, "time", Mock(monotonic=lambda: now[0], sleep=sleep))
    board.statuses = Mock(wraps=board.statuses)
    assert orphans._wait_until_stopped(runtime, board, lease.Expiry("a test"))
    assert board.statuses.call_count == 1 and now[0] < 6


@pytest.fixture(scope="module")
def ranks(tmp_path_factory, llama):
    """Two pipelines of two stages have trained two steps, and have a snapshot of the first."""
    run = Run.create(tmp_path_factory.mktemp("ranks"), llama, random_rows())
    return train_with_snapshots(run, layout(dp=2, pp=2), until=2)


def save_jointly(checkpoint_dir, actors):
    """Runs each (kind, chunks with their arrays) as an actor, on a thread."""
    arrived = threading.Barrier(len(actors))

    def act(kind, held):
        def read(manifest):
            arrays = lambda wanted: [held[at.chunk][1][at.shard_index] for at, _ in wanted]  # noqa: E731
            return Snapshot(manifest, arrays).shards()

        chunks = [chunk for chunk, _ in held.values()]
        lines = lines_of_metrics(max((chunk.recent for chunk in chunks), key=len))
        with SaveBoard(checkpoint_dir, 1, kind) as board:
            arrived.wait()
            JointSave(checkpoint_dir, board, Seal(1, 0, "a test", lines), chunks, read).run()

    with ThreadPoolExecutor(len(actors)) as pool:
        list(pool.map(act, *zip(*actors, strict=True)))


@pytest.mark.parametrize(
    ("url", "stages", "has_stores", "step"),
    [
        ("folder", [0, 1, 1], True, 2),
        ("s3", [0, 1, 1], True, 2),
        ("folder", [1, 1], True, 1),
        ("folder", [1, 1], False, 0),
    ],
    indirect=["url"],
)
def test_the_actors_that_are_left_save_the_newest_complete_step(
    tmp_path, llama, reference, ranks, url, stages, has_stores, step, monkeypatch
):
    monkeypatch.setattr(joint_save, "SETTLE_SECONDS", 0.1)
    monkeypatch.setattr(joint_save, "GIVE_UP_SECONDS", 8 if step else 0.2)
    run = Run.create(tmp_path, llama, random_rows(), {"checkpoint.dir": url})
    stage_of = [layout(dp=2, pp=2).position(rank).pp for rank in range(4)]
    alive = {n: r for stage in {*stages} for n, r in enumerate(ranks) if stage_of[n] == stage}
    actors = [(WORKER, rank.live) for rank in list(alive.values())[-len(stages) :]]
    if has_stores:  # Only the two stores together have the snapshot.
        actors += [(STORE, merged(*(rank.snapshots for rank in ranks[n::2]))) for n in (0, 1)]
    save_jointly(run.spec.checkpoint_dir, actors)
    publish_drafts(folder := RunFolder(tmp_path), run.spec.checkpoint_dir, RecordingDisplay())
    assert step_of(run.spec.checkpoint_dir.latest()) == step
    if step:
        assert_same_curve(folder.lines("metrics.jsonl") + run.train(layout()), reference[0])
        assert_same_weights(run.weights(), reference[1])


def _train_alone(grid, spec):
    trainer, sent = Trainer(spec, grid), []
    trainer.restore(None)
    TrainLoop(trainer, "alone", sent.append, ControlFlags).run()
    return sent


def test_report_and_export_publish_the_draft_of_a_run_that_has_no_driver(
    tmp_path, llama, reference, capsys
):
    held_out = str(save_rows(tmp_path / "held.jsonl", random_rows([9])))
    settings = {"data.eval_path": held_out, "log.samples": 1}
    run = Run.create(tmp_path / "run", llama, random_rows(), settings, begin=True)
    (sent,) = on_ranks(layout(), _train_alone, run.spec, shared=True)
    (written,) = (report for report in sent if isinstance(report, CheckpointWritten))
    seal = Seal(1, lines=lines_of_reports(sent, run.spec.sampling))
    drafts.seal(run.spec.checkpoint_dir, written.staging_dir, written.state, seal)
    command = lambda name: main([name, f"run.dir={run.folder}"])  # noqa: E731
    with RunFolder.open(str(run.folder)):  # A driver that is starting will publish it itself.
        assert command("export") == 2 and "no checkpoint yet" in "".join(capsys.readouterr())
    assert command("export") == command("report") == 0
    assert capsys.readouterr().out.count("The workers saved step 3") == 1
    weights = AutoModelForCausalLM.from_pretrained(run.folder / "model").state_dict()
    assert_same_weights(weights, reference[1])
    folder = RunFolder(run.folder)
    assert_same_curve(folder.lines("metrics.jsonl"), reference[0])
    assert [e["kind"] for e in folder.lines("events.jsonl")] == ["evaluation", "checkpoint"]
    assert list(read_samples(folder)) == [0, 1, 2, 3]
    assert "sample_answer_ids" not in json.dumps(folder.lines("metrics.jsonl"))


def test_a_lease_expires_only_for_a_driver_or_a_head_that_is_really_gone():
    silent = partial(Silence, driver_seconds=lease.SILENT_SECONDS)
    assert not silent(driver_seconds=1e6).expiry(0)  # The driver is only paused.
    assert silent(has_driver_ended=True).expiry(0) and silent(driver_seconds=120).expiry(120)
    assert not silent(driver_seconds=119, has_driver_ended=True).expiry(120)
    assert Silence(is_cluster_ending=True).expiry(120)
    assert silent(head_seconds=lease.HEAD_LOST_SECONDS).expiry(1e6).is_head_lost
    assert not Silence(head_seconds=lease.HEAD_LOST_SECONDS).expiry(120)
    assert Silence(head_seconds=30).expiry(120).is_head_lost
    (thawed := Silence()).add(3600)  # The actor's own process stood still for an hour.
    assert not thawed.expiry(0.1)
