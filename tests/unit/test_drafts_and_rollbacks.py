"""Workers save without a driver in a run whose guards have passed or failed an audit."""

import time
from functools import cache, partial

import pytest

from orchestrator.controller import replan
from orchestrator.controller.drafts import publish_drafts
from orchestrator.protocol.guards import Miscomputed, StateSpoiled
from orchestrator.protocol.unlogged import lines_of_metrics, lines_of_reports
from orchestrator.record.timeline import Timeline
from orchestrator.state import drafts
from orchestrator.state.drafts import Seal
from orchestrator.state.manifest import METADATA, TrainState
from tests.support.lying_cluster import GuardedRun
from tests.support.planning import virtual

STEPS = 20


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(replan, "replan", cache(replan.replan))
    settings = {"checkpoint.every_steps": 2}
    return GuardedRun(tmp_path, virtual(3), settings, preset="ddp", steps=STEPS, keep=1)


def seal(run, step, unlogged, epoch=1, **fields):
    lines = lines_of_metrics(map(run.cluster.metrics, unlogged))
    (staging_dir := run.spec.checkpoint_dir.staging_dir(step, "alone")).mkdir(parents=True)
    (staging_dir / METADATA).write_text("intact")
    fields.setdefault("generation", run.cluster.generation)
    content = Seal(epoch, reason="no driver had answered", lines=lines, **fields)
    drafts.seal(run.spec.checkpoint_dir, staging_dir, TrainState(step), content)


def seal_as_spoiled(run, step, earlier=(), **fields):
    lines = lines_of_reports([*earlier, StateSpoiled(step, "audit", (1,))], None)
    (staging_dir := run.spec.checkpoint_dir.staging_dir(step, "spoiled")).mkdir(parents=True)
    drafts.write_seal(staging_dir, Seal(1, step, lines=lines, is_spoiled=True, **fields))


def end_all_actors(run):
    run.cluster.kill_worker(0)
    run.cluster.workers.clear()
    run.cluster.lose_snapshots()


def die():
    raise SystemExit


def run_until_killed_after_a_rollback(run, step):
    """The audit of step 10 fails, and the driver dies before the run repeats `step`."""
    run.cluster.before_step(7, partial(run.cluster.make_wrong, 2))
    run.cluster.before_step(step, lambda: None, die)
    with pytest.raises(SystemExit):
        run.run()
    assert run.events("restore", "step") == [4]


def publish(run):
    publish_drafts(run.folder, run.spec.checkpoint_dir, run.display)


def test_a_draft_logs_the_steps_that_replace_spoiled_ones(run):
    run_until_killed_after_a_rollback(run, 5)
    seal(run, 11, range(5, 12))
    publish(run)
    assert Timeline.of(run.folder).curve["loss"].tolist() == [1 / step for step in range(1, 12)]


@pytest.mark.parametrize("is_spoiled", [False, True])
def test_a_seal_without_metrics_is_not_taken_for_one_from_before_the_rollback(run, is_spoiled):
    """Rank 0 has no metrics if the driver had stored every step before it died."""
    run_until_killed_after_a_rollback(run, 9)
    assert run.saved_steps == [4, 8]
    if is_spoiled:
        seal_as_spoiled(run, 9, generation=1)
    else:
        seal(run, 9, [])
    publish(run)
    assert run.saved_steps == ([4] if is_spoiled else [4, 9])


def test_a_finding_that_a_driver_has_dealt_with_does_not_block_later_drafts(run):
    run_until_killed_after_a_rollback(run, 6)
    # Rank 0 does this if the driver is silent during the recovery.
    seal_as_spoiled(run, 10, generation=0)
    seal(run, 11, range(5, 12))
    publish(run)
    assert run.saved_steps == [4, 11] and len(run.events("rollback", "step")) == 1


def test_without_audits_a_finding_costs_no_step_that_the_workers_have_saved(tmp_path):
    run = GuardedRun(tmp_path, virtual(2), {"checkpoint.every_steps": 2}, audit_every=0)
    run.cluster.before_step(5, die)
    with pytest.raises(SystemExit):
        run.run()
    seal(run, 7, range(5, 8)), seal_as_spoiled(run, 8)
    publish(run)
    assert run.saved_steps == [4, 7] and run.events("corruption", "good_step") == [7]
    assert Timeline.of(run.folder).curve["step"].tolist() == list(range(1, 8))


def test_a_paused_driver_saves_again_what_its_workers_have_found_spoiled(run):
    def fail_an_audit_alone():
        seal_as_spoiled(run, 10)
        end_all_actors(run)

    run.cluster.before_step(9, fail_an_audit_alone)
    run.run()
    assert run.events("restore", "step") == [4]
    assert run.events("checkpoint", "step") == [2, 4, 6, 8, *range(6, STEPS + 1, 2)]


def test_a_paused_driver_learns_of_the_audit_that_its_workers_have_passed(run):
    def pass_an_audit_alone():
        seal(run, 10, range(7, 11), checked_step=10)
        end_all_actors(run)

    run.cluster.before_step(7, pass_an_audit_alone)
    run.cluster.before_step(13, partial(run.cluster.make_wrong, 2))
    run.run()
    assert run.events("restore", "step") == [10, 10]


@pytest.mark.parametrize(("generation", "skew", "saved"), [(0, 3600, [4]), (1, -3600, [4, 9])])
def test_the_clock_of_rank_0_does_not_decide_whether_a_draft_predates_a_rollback(
    run, generation, skew, saved
):
    run_until_killed_after_a_rollback(run, 5)
    metrics = run.cluster.metrics
    run.cluster.metrics = lambda step: metrics(step) | {"time": time.time() + skew}
    seal(run, 9, range(5, 10), generation=generation)
    publish(run)
    assert run.saved_steps == saved


def test_a_finding_that_is_published_from_a_seal_is_posted_to_the_webhook(run):
    def fail_an_audit_alone():
        seal_as_spoiled(run, 10, earlier=[Miscomputed(3, (1,))])
        end_all_actors(run)

    posted = []
    run.controller._event_log.on_event = posted.append
    run.cluster.before_step(9, fail_an_audit_alone)
    run.run()
    found = [(e["step"], e.get("good_step")) for e in posted if e["kind"] == "corruption"]
    assert found == [(3, None), (10, 5)] and run.events("corruption", "step") == [3, 10]


def test_a_finding_holds_for_actors_that_a_new_driver_has_reached_before_they_saved(run):
    run.cluster.before_step(7, die)
    with pytest.raises(SystemExit):
        run.run()
    seal_as_spoiled(run, 10, checked_step=5), seal(run, 11, range(7, 12), epoch=2)
    publish(run)
    assert run.saved_steps == [4]
