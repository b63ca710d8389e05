"""The real controller leads runs whose fake GPUs compute wrong numbers."""

import signal
from dataclasses import replace
from functools import cache, partial

import pytest

from orchestrator import RunFailed
from orchestrator.controller import loop, replan, rollback
from orchestrator.controller.corruption import MAX_ROLLBACKS
from orchestrator.controller.decide import decide
from orchestrator.controller.state import ControllerState
from orchestrator.controller.stop import StopSignal
from orchestrator.data.sequences import PackedDataset
from orchestrator.protocol.guards import Miscomputed, ReplaysStopped, Spike, StateSpoiled
from orchestrator.protocol.reports import CheckpointWritten
from orchestrator.record.held_out import HeldOut
from orchestrator.record.report import write_report
from orchestrator.record.timeline import Timeline
from orchestrator.state.eval_history import EvalHistory
from orchestrator.state.manifest import METADATA, TrainState
from tests.support.lying_cluster import WRONG_FILE, WRONG_LOSS, GuardedRun
from tests.support.planning import virtual

EVERY_2 = {"checkpoint.every_steps": 2}
CACHED_REPLAN = cache(replan.replan)


@pytest.fixture
def guarded(tmp_path, monkeypatch):
    """Every decision of these runs is made from the state's JSON, as a new driver would make it."""

    def from_json(state, *event):
        return decide(ControllerState.from_json(state.to_json()), *event)

    monkeypatch.setattr(loop, "decide", from_json)
    monkeypatch.setattr(replan, "replan", CACHED_REPLAN)
    return partial(GuardedRun, tmp_path, preset="ddp", steps=20)


def reporting(run, report):
    return lambda: run.cluster.reports.append(report)


def stopping(run):
    return partial(setattr, run.stop, "signal", signal.SIGTERM)


def assert_undisturbed(run):
    curve = Timeline.of(run.folder).curve
    assert curve["loss"].tolist() == [1 / step for step in range(1, run.spec.steps + 1)]
    assert run.saved_steps[-1] == run.spec.steps
    assert not list(run.spec.checkpoint_dir.folder.glob(f"step-*/{WRONG_FILE}"))


def test_a_gpu_is_left_out_after_its_second_miscomputed_step_and_no_step_is_repeated(guarded):
    run = guarded(virtual(3))
    for step, rank in (3, 1), (4, 2), (7, 1), (8, 1):
        run.cluster.before_step(step, reporting(run, Miscomputed(step, (rank,))))
    run.run()
    first, second = run.events("plan", "workers")
    assert run.events("corruption", "step") == [3, 4, 7, 8]
    assert run.events("corruption", "pid") == [first[rank]["pid"] for rank in (1, 2, 1, 1)]
    assert set(run.events("corruption", "node")) == {"node0"}
    assert run.events("gpu_left_out", "gpu") == ["1"] and run.events("gpu_left_out", "step") == [8]
    assert [worker["gpu"] for worker in second] == ["0", "2"]
    assert run.cluster.executed == list(range(1, 21)) and not run.events("rollback", "step")


def test_faults_without_a_known_rank_blame_only_the_gpu_that_their_suspects_share(guarded):
    run = guarded(virtual(4))
    for step, suspects in (2, ()), (3, (0, 1)), (4, (0, 1)), (6, (1, 3)):
        run.cluster.before_step(step, reporting(run, Miscomputed(step, (), suspects)))
    run.run()
    assert run.events("corruption", "ranks") == [[], [], [], [1]]
    assert run.events("gpu_left_out", "gpu") == ["1"]


@pytest.mark.parametrize("keep", [1, 2])
def test_a_failed_audit_returns_to_the_last_good_checkpoint_which_was_not_pruned(guarded, keep):
    run = guarded(virtual(3), EVERY_2, keep=keep)
    run.cluster.before_step(11, partial(run.cluster.make_wrong, 2))
    run.run()
    assert run.events("corruption", "step") == [15]
    assert run.events("corruption", "good_step") == [10]
    assert run.events("restore", "step") == [10]
    assert run.events("restore", "source") == ["checkpoint"]
    assert run.set_aside_steps == [12, 14][-keep:]
    assert run.events("checkpoint", "step") == [*range(2, 15, 2), *range(12, 21, 2)]
    assert run.events("gpu_left_out", "gpu") == ["2"] and list(map(len, run.plans)) == [3, 2]
    assert WRONG_LOSS in [line["loss"] for line in run.folder.lines("metrics.jsonl")]
    assert_undisturbed(run)
    assert run.saved_steps == [18, 20][-keep:], "a passed audit releases the older checkpoint"


def test_without_a_good_checkpoint_the_run_starts_again(guarded):
    run = guarded(virtual(2))
    run.cluster.before_step(7, partial(run.cluster.make_wrong, 0))
    run.run()
    assert run.cluster.executed == [*range(1, 10), *range(1, 21)]
    assert_undisturbed(run)


def test_a_snapshot_is_used_if_it_is_known_to_be_good(guarded):
    run = guarded(virtual(2), audit_every=1)
    run.cluster.before_step(7, partial(run.cluster.make_wrong, 0))
    run.run()
    assert run.events("restore", "source") == ["memory"] and run.events("rollback", "step") == [0]
    assert run.cluster.executed == list(range(1, 21))


def test_the_audit_of_the_last_step_covers_the_steps_before_it(guarded):
    run = guarded(virtual(2), EVERY_2, steps=13)
    run.cluster.before_step(11, partial(run.cluster.make_wrong, 1))
    run.run()
    assert run.events("corruption", "step") == [13] and run.set_aside_steps == [12]
    assert_undisturbed(run)


def test_a_step_at_which_patience_may_end_the_run_is_audited(guarded):
    settings = {"train.patience": 2, "train.eval_every_steps": 3, "data.eval_fraction": 0.1}
    run = guarded(virtual(1), settings, audit_every=8)
    spec = replace(run.spec, eval_tokens=run.folder.path)

    def audited(since_best):
        history = EvalHistory(since_best=since_best)
        return [n + 1 for n in range(20) if spec.audits_after(TrainState(n, eval_history=history))]

    assert audited(0) == [8, 16, 20] and audited(1) == [3, 6, 8, 9, 12, 15, 16, 18, 20]


def test_a_failure_soon_after_a_rollback_does_not_bring_the_spoiled_snapshot_back(guarded):
    run = guarded(virtual(3), EVERY_2)
    kill = partial(run.cluster.kill_worker, 0)
    run.cluster.before_step(11, partial(run.cluster.make_wrong, 2), kill)
    run.run()
    assert run.events("restore", "step")[:2] == [10, 10]
    assert_undisturbed(run)


def test_a_checkpoint_that_is_reported_after_the_failed_check_is_not_committed(guarded):
    run = guarded(virtual(2))

    def late_save():
        (draft := run.spec.checkpoint_dir.staging_dir(8, "late")).mkdir(parents=True)
        (draft / METADATA).write_text("intact")
        spoiled = StateSpoiled(9, "checksum", ())
        run.cluster.reports += [spoiled, CheckpointWritten(draft, TrainState(8))]
        run.cluster.is_running = False

    run.cluster.before_step(9, late_save)
    run.run()
    assert run.events("checkpoint", "step") == [20] and not run.events("gpu_left_out", "gpu")


def test_one_wrong_checksum_costs_a_rollback_and_the_second_costs_the_gpu(guarded):
    run = guarded(virtual(3), EVERY_2)
    run.cluster.verdict = lambda step, ranks: StateSpoiled(step, "checksum", ranks)
    run.cluster.before_step(7, partial(run.cluster.make_wrong, 1))
    run.run()
    assert run.events("rollback", "step") == [4, 4] and list(map(len, run.plans)) == [3, 3, 2]
    assert_undisturbed(run)


def test_a_group_that_is_suspected_of_two_rollbacks_is_left_out(guarded):
    run = guarded(virtual(4))
    run.cluster.verdict = lambda step, _: StateSpoiled(step, "audit", (), (2, 3))
    run.cluster.before_step(2, partial(run.cluster.make_wrong, 3))
    run.run()
    assert run.events("gpu_left_out", "gpu") == ["2", "3"]
    assert_undisturbed(run)


def test_a_fault_that_cannot_be_traced_ends_the_run_with_only_good_checkpoints(guarded):
    run = guarded(virtual(2), EVERY_2)
    run.cluster.verdict = lambda step, _: StateSpoiled(step, "audit", (), (0, 1))
    run.cluster.before_step(7, partial(run.cluster.make_wrong, 1))
    with pytest.raises(RunFailed, match="tried 4 times to get past step 10"):
        run.run()
    assert len(run.events("rollback", "step")) == MAX_ROLLBACKS + 1
    assert run.saved_steps == [4] and not run.events("gpu_left_out", "gpu")


def test_rollbacks_with_progress_between_them_do_not_end_the_run(guarded):
    run = guarded(virtual(2), EVERY_2, steps=60)

    def mend(step, _):
        run.cluster.wrong.clear()
        return StateSpoiled(step, "checksum", (), (0, 1))

    run.cluster.verdict = mend
    for step in range(7, 60, 10):
        run.cluster.before_step(step, partial(run.cluster.make_wrong, 0))
    run.run()
    assert len(run.events("rollback", "step")) == 6
    assert_undisturbed(run)


@pytest.mark.parametrize("is_quiet", [True, False])
def test_a_run_whose_only_gpu_is_blamed_fails_with_its_good_steps_saved(guarded, is_quiet):
    run = guarded(virtual(1), EVERY_2)
    if is_quiet:
        run.cluster.before_step(7, partial(run.cluster.make_wrong, 0))
    for step in () if is_quiet else (3, 6):
        run.cluster.before_step(step, reporting(run, Miscomputed(step, (0,))))
    with pytest.raises(RunFailed, match=r"GPU 0 .* wrong numbers, and the run has no other GPU"):
        run.run()
    assert run.saved_steps[-1] == (4 if is_quiet else 7)


def test_without_audits_a_gpu_that_is_always_wrong_costs_no_step(guarded):
    run = guarded(virtual(3), EVERY_2, audit_every=0, keep=1)

    def fail_replays():
        run.cluster.reports.append(StateSpoiled(8, "replay", (1,)))
        run.cluster.is_running = False

    run.cluster.before_step(8, fail_replays)
    run.run()
    assert run.cluster.executed == list(range(1, 21)) and run.saved_steps == [20]
    assert run.events("gpu_left_out", "gpu") == ["1"] and not run.set_aside_steps


def test_a_resumed_run_still_knows_which_checkpoint_is_good(guarded):
    run = guarded(virtual(2), EVERY_2, keep=1)
    run.cluster.before_step(6, partial(run.cluster.make_wrong, 1))
    run.cluster.before_step(7, stopping(run))
    run.run()
    assert run.saved_steps == [4, 8]
    run.stop = StopSignal(None)
    run.resume()
    run.run()
    assert run.events("restore", "step") == [8, 4]
    assert_undisturbed(run)


def test_a_stop_during_a_rollback_leaves_no_spoiled_step_in_the_folder_or_the_report(guarded):
    run = guarded(virtual(2), EVERY_2)
    run.cluster.before_step(7, partial(run.cluster.make_wrong, 1))
    run.cluster.before_step(10, stopping(run))
    state = run.run()
    assert state.saved_step == 4 and run.saved_steps == [4] and run.set_aside_steps == [6, 8]
    assert Timeline.of(run.folder).curve["step"].tolist() == [1, 2, 3, 4, 5]
    # Checkpoint 4 was saved before any audit, and only the rollback's event says that it is good.
    assert rollback.checks_to_resume(run.spec, run.folder).good_step == 4


def test_a_driver_that_dies_in_a_rollback_has_it_finished_by_the_next(guarded, monkeypatch):
    run = guarded(virtual(2), EVERY_2)
    run.cluster.before_step(7, partial(run.cluster.make_wrong, 1))

    def die(*_):
        raise SystemExit

    with monkeypatch.context() as patched, pytest.raises(SystemExit):
        patched.setattr(rollback, "roll_back", die)
        run.run()
    assert run.saved_steps == [4, 6, 8]
    run.cluster.wrong.clear()
    run.resume()
    run.run()
    assert run.events("restore", "step") == [4]
    assert_undisturbed(run)
    run.resume()
    assert run.saved_steps == [18, 20], "a finished rollback is not done again"


def test_the_best_step_of_the_good_checkpoint_is_kept_and_a_spoiled_best_is_forgotten(guarded):
    run = guarded(virtual(1), {"checkpoint.keep_best": True, "data.eval_fraction": 0.1}, keep=1)
    run.spec = replace(run.spec, eval_tokens=run.folder.path / "held")
    folder = run.spec.checkpoint_dir
    for step, best, good_step in (2, 2, 0), (4, 2, 2), (6, 6, 5), (8, 6, 5):
        (draft := folder.staging_dir(step, "test")).mkdir(parents=True)
        (draft / METADATA).write_text("intact")
        history = EvalHistory("held", best_step=best, best_loss=1 / best, keeps_best=True)
        folder.commit(draft, TrainState(step, eval_history=history, good_step=good_step))
        run.folder.metrics({"step": step, "time": step, "eval_loss": 1 / step})
    assert run.saved_steps == [2, 4, 6, 8]
    run.folder.event(10, "corruption", good_step=5)
    rolled_back = rollback.roll_back(run.spec, run.controller._event_log, 5)
    assert (rolled_back.saved_step, rolled_back.history.best_step) == (4, 2)
    assert list(HeldOut.of(run.folder, Timeline.of(run.folder)).losses) == [2, 4]


def test_a_spike_names_its_files_in_the_log_the_terminal_and_the_report(guarded, read):
    for number, name in enumerate("ab"):
        read.save([{"input_ids": [100 * number + n, 0]} for n in range(1, 6)], f"d/{name}.jsonl")
    cache = read.cache_spec(path := str(read.folder / "d")).build()
    run = guarded(virtual(2), {"data.path": path, "train.global_batch": 1})
    run.spec = replace(run.spec, tokens=cache)
    run.resume()
    spike = Spike(3, 9.5, float("inf"), skipped=True, replayed=True, on_other_gpus=True)
    run.cluster.before_step(3, reporting(run, spike))
    run.cluster.before_step(4, reporting(run, Miscomputed(4, (1,))))
    run.cluster.before_step(6, reporting(run, ReplaysStopped(6, "The loss is random.")))
    run.run()
    (row,) = PackedDataset(cache).batch(3, 1, run.spec.config.train.seed)
    number, document = divmod(int(row.ids[0]), 100)
    file = f"{path}/{'ab'[number]}.jsonl"
    assert run.events("spike", "step") == [3] and run.events("spike", "files") == [[file]]
    listed = {"file": file, "document": document, "tokens": [0, 2]}
    assert run.events("spike", "documents") == [[listed]]
    assert f"left out. Its rows came from {file} (document {document})." in run.display.text
    assert "The loss is random." in run.events("warning", "detail")[0]
    write_report(run.folder)
    page = (run.folder.path / "report.html").read_text()
    for kind in "spike", "corruption":
        assert f'class="mark {kind}"' in page and f"<b>1</b>{kind}<" in page
    assert file in page


def test_a_spike_is_logged_even_if_the_token_cache_is_gone(guarded):
    run = guarded(virtual(1))
    run.cluster.before_step(3, reporting(run, Spike(3, 9.5, 80, skipped=False, replayed=False)))
    run.run()
    assert run.events("spike", "files") == [[]] and "are not known" in run.display.text
