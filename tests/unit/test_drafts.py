"""On the fake cluster, workers save and end while their driver is away, and it then wakes up."""

import json
from dataclasses import asdict

import pytest

from orchestrator import UserError
from orchestrator.common.checksum import checksum
from orchestrator.protocol.guards import Spike
from orchestrator.protocol.reports import StepFinished
from orchestrator.protocol.unlogged import lines_of_reports
from orchestrator.state import drafts
from orchestrator.state.checkpoint_dir import SEAL
from orchestrator.state.drafts import Seal
from orchestrator.state.manifest import METADATA, TrainState
from tests.support.fake_cluster import FakeRun
from tests.support.planning import virtual


def expire(run, until, epoch=1):
    """The workers train up to a step without reporting it, seal a draft, and exit."""
    cluster, checkpoint_dir = run.cluster, run.spec.checkpoint_dir
    unread = [StepFinished(cluster.metrics(step)) for step in range(cluster.step, until + 1)]
    unread.append(Spike(until, 9.0, float("inf"), skipped=False, replayed=True))
    (staging_dir := checkpoint_dir.staging_dir(until, cluster._attempt)).mkdir(parents=True)
    (staging_dir / METADATA).write_text("intact")
    seal = Seal(epoch, reason="no driver had answered", lines=lines_of_reports(unread, None))
    drafts.seal(checkpoint_dir, staging_dir, TrainState(until), seal)
    cluster.kill_worker(0)
    cluster.workers.clear()
    cluster.lose_snapshots()
    return staging_dir


@pytest.fixture
def run(tmp_path):
    return FakeRun(tmp_path, virtual(2), {"checkpoint.every_steps": 2})


@pytest.mark.parametrize(("until", "plans"), [(7, 2), (10, 1)])
def test_the_driver_goes_on_from_the_draft_and_logs_each_step_once(run, until, plans):
    run.cluster.before_step(4, lambda: expire(run, until))
    assert run.run().is_complete
    assert run.cluster.executed == [1, 2, 3, *range(until + 1, 11)] and len(run.plans) == plans
    assert [line["step"] for line in run.folder.lines("metrics.jsonl")] == list(range(1, 11))
    assert until in run.events("checkpoint", "step") and run.events("spike", "step") == [until]
    assert not list(run.spec.checkpoint_dir.folder.rglob(SEAL))


@pytest.mark.parametrize(
    "event", [{"kind": "adopted", "epoch": 2}, {"kind": "corruption", "good_step": 2}]
)
def test_a_draft_is_not_used_after_a_later_driver_or_a_rollback(run, event):
    def fault():
        run.folder.event(3, **event)
        expire(run, 7, epoch=1)

    run.cluster.before_step(4, fault)
    run.run()
    assert run.cluster.executed == [1, 2, 3, *range(3, 11)]
    assert 7 not in run.events("checkpoint", "step") and not run.events("spike", "step")


def test_the_draft_of_workers_that_were_cut_off_is_removed_once_the_run_has_passed_it(run):
    def fault():
        expire(run, 3)
        run.cluster.snapshot_step = 3  # The run's other nodes still have the state.

    run.cluster.before_step(4, fault)
    run.run()
    assert run.events("restore", "source") == ["memory"]
    assert 3 not in run.events("checkpoint", "step")
    assert not list(run.spec.checkpoint_dir.folder.glob(".draft-*"))


def test_a_seal_of_version_1_is_still_read(tmp_path):
    """A seal that cannot be read loses its draft, so a change of these fields needs a version."""
    lines = {"metrics": [{"step": 7, "loss": 0.5}], "events": [], "samples": []}
    fields = {"epoch": 3, "step": 7, "reason": "a test", "lines": lines, "checked_step": 5}
    fields |= {"is_spoiled": False, "generation": 2, "sizes": {"__0_0.distcp": 9}}
    stored = {"version": 1} | fields
    (tmp_path / "seal.json").write_text(json.dumps(stored | {"crc32": checksum(stored)}))
    assert asdict(drafts.read_seal(tmp_path)) == fields


def test_a_seal_of_a_later_release_is_refused(run):
    def fault():
        seal = expire(run, 7) / SEAL
        fields = {"version": drafts.VERSION + 1}
        seal.write_text(json.dumps(fields | {"crc32": checksum(fields)}))

    run.cluster.before_step(4, fault)
    with pytest.raises(UserError, match="Upgrade orchestrator"):
        run.run()
