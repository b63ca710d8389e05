"""The guards find something while there is no driver, and the next driver adopts the workers."""

import pickle
from functools import cache, partial

import pytest

from orchestrator.controller import replan
from orchestrator.controller.drafts import publish_drafts
from orchestrator.controller.from_folder import state_to_resume
from orchestrator.controller.records import Adoption
from orchestrator.controller.spike_log import SpikeLog
from orchestrator.protocol.guards import Miscomputed, Spike
from orchestrator.protocol.reports import CheckpointWritten
from orchestrator.protocol.unlogged import lines_of_reports
from orchestrator.record.timeline import Timeline
from orchestrator.state import drafts
from orchestrator.state.drafts import Seal
from orchestrator.state.manifest import TrainState
from tests.support.lying_cluster import GuardedRun
from tests.support.planning import virtual

STEPS = 14
CURVE = [1 / step for step in range(1, STEPS + 1)]


def die():
    raise SystemExit


@pytest.fixture
def run(tmp_path, monkeypatch):
    """The audit of step 5 has passed, step 6 is saved, and the driver has died in step 7."""
    monkeypatch.setattr(replan, "replan", cache(replan.replan))
    monkeypatch.setattr(SpikeLog, "_origins_of", lambda *_: [])
    run = GuardedRun(tmp_path, virtual(3), {"checkpoint.every_steps": 2}, preset="ddp", steps=STEPS)
    run.cluster.before_step(7, die)
    with pytest.raises(SystemExit):
        run.run()
    return run


def fail_an_audit_alone(run):
    """Returns the reports that rank 0 holds."""
    run.cluster.make_wrong(2)
    reports = []
    while run.cluster.is_running:
        reports += run.cluster.poll()
    (staging_dir := run.spec.checkpoint_dir.staging_dir(10, "spoiled")).mkdir()
    lines = lines_of_reports(reports, None)
    drafts.write_seal(staging_dir, Seal(1, 10, lines=lines, checked_step=5, is_spoiled=True))
    return reports


def publish(run):
    publish_drafts(run.folder, run.spec.checkpoint_dir, run.display)


def adopt(run, reports, repeated=0):
    """Rank 0 sends `reports`. The dead driver has handled the first `repeated` of them."""
    cluster, record = run.cluster, pickle.loads(pickle.dumps(run.cluster.record))
    cluster.poll = partial(_send_once, cluster, reports)
    cluster.is_running = is_whole = cluster.ranks[0] in cluster.workers
    run.new_controller(state_to_resume(run.spec, run.folder, run.display, run.clock.now())[0])
    run.controller.run(
        cluster, run.work, Adoption(record, 2, [], is_whole, record.handled - repeated)
    )


def _send_once(cluster, reports):
    del cluster.poll
    cluster.is_running = not cluster.wrong
    return reports


@pytest.mark.parametrize("is_sealed_before_the_driver_starts", [True, False])
def test_a_finding_outlives_rank_0(run, is_sealed_before_the_driver_starts):
    fail_an_audit_alone(run)
    run.cluster.wrong.clear()  # No later audit finds the spoiled steps.
    run.cluster.kill_worker(0)
    if is_sealed_before_the_driver_starts:
        publish(run)
    adopt(run, [])
    assert run.events("restore", "step")[0] == 4
    assert Timeline.of(run.folder).curve["loss"].tolist() == CURVE


def test_a_finding_that_is_published_and_then_reported_is_logged_once_and_blames_its_gpu(run):
    reports = fail_an_audit_alone(run)
    publish(run)
    adopt(run, reports)
    assert run.events("corruption", "step") == [10] and len(run.cluster.quarantined) == 1
    assert Timeline.of(run.folder).curve["loss"].tolist() == CURVE


def test_a_checkpoint_that_a_published_finding_has_set_aside_is_not_committed_again(run):
    committed = CheckpointWritten(run.spec.checkpoint_dir.staging_dir(6, "a"), TrainState(6))
    reports = fail_an_audit_alone(run)
    publish(run)
    adopt(run, [committed, *reports], repeated=1)
    assert run.set_aside_steps == [6] and "cannot be saved" not in run.display.text


def test_a_spike_that_a_draft_has_logged_is_not_logged_again_until_its_step_is_repeated(run):
    reports = [Spike(7, 9.0, 9.0, skipped=False, replayed=True), Miscomputed(8, (1,))]
    for event in lines_of_reports(reports, None).events:
        run.folder.event(**event)
    cluster = run.cluster
    cluster.before_step(
        7, lambda: cluster.kill_worker(0), lambda: cluster.reports.append(reports[0])
    )
    adopt(run, reports)
    kinds = [event["kind"] for event in run.folder.lines("events.jsonl")]
    found = [kind for kind in kinds if kind in ("spike", "corruption", "failure")]
    assert found == ["spike", "corruption", "failure", "spike"]
    assert sum(run.controller.state.health.gpu_faults.values()) == 1
