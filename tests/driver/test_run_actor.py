"""These tests call an actor's class directly, with a real lease whose threads do nothing."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from orchestrator.cluster import launcher, ray_internals, run_actor
from orchestrator.cluster.heartbeats import INTERVAL_SECONDS
from orchestrator.cluster.lease import DriverLease, LeaseTerms
from orchestrator.cluster.report_log import ReportLog
from orchestrator.cluster.run_actor import FencedHandle, OldEpoch, RunActor
from orchestrator.protocol.guards import ChecksPassed
from orchestrator.protocol.reports import StateRestored
from tests.support.fake_cluster import FakeRun


class Waiter(RunActor):
    def wait(self, has_begun):
        self._wait_until(has_begun.set)  # This condition is never true.

    def echo(self, value):
        return value


@pytest.fixture(autouse=True)
def idle_leases(tmp_path, monkeypatch):
    monkeypatch.setattr(ray_internals, "session_folder", lambda: str(tmp_path))
    for name in ("_watch", "_check_head"):
        monkeypatch.setattr(DriverLease, name, lambda _: None)


def test_an_adoption_ends_the_old_drivers_calls_and_refuses_new_ones():
    old, new, has_begun = LeaseTerms(1, "a", 120), LeaseTerms(2, "b", 120), threading.Event()
    actor = Waiter(old)
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(actor.deliver, 1, "wait", has_begun)
        has_begun.wait()
        assert actor.renew(old) and actor.deliver(1, "echo", 7) == 7 and not waiting.done()
        assert actor.renew(new) and isinstance(waiting.exception(), OldEpoch)
    with pytest.raises(OldEpoch):
        actor.deliver(1, "echo", 7)
    assert not actor.renew(old) and not actor.retire(old)
    assert actor.renew(new) and actor.deliver(2, "echo", 7) == 7


def test_any_call_of_its_own_driver_renews_an_actors_lease():
    actor = Waiter(LeaseTerms(2, "b", 120))
    (silence := actor._lease.silence).driver_seconds = 119
    with pytest.raises(OldEpoch):
        actor.deliver(1, "echo", 7)
    assert silence.is_driver_silent
    actor.deliver(2, "echo", 7)
    assert not silence.is_driver_silent


def test_only_an_actor_that_gets_no_other_call_gets_renewals_and_those_do_not_pile_up(
    tmp_path, monkeypatch
):
    now, answered = [0.0], []
    for module in (launcher, run_actor):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: now[0]))
    monkeypatch.setattr(launcher, "finished", lambda calls: [a for a in calls if a in answered])
    run = FakeRun(tmp_path, [])
    driver = launcher.DetachedLauncher(run.spec, run.folder, "", is_embedded=False)
    training, idle, frozen = actors = [FencedHandle(Mock(), 1) for _ in range(3)]
    driver._leased.update(actors)
    answered += [training, idle]
    for _ in range(6):
        training.heartbeat.remote()
        now[0] += INTERVAL_SECONDS
        driver._renew_idle_actors()
    renewals = [actor.plain_handle.renew.remote.call_count for actor in (training, idle, frozen)]
    assert renewals == [0, 3, 1]


@pytest.mark.parametrize("has_begun", [False, True])
def test_a_driver_that_fails_before_its_controller_begins_leaves_the_adopted_actors_to_save(
    tmp_path, monkeypatch, has_begun
):
    monkeypatch.setattr(launcher, "ray_internals", Mock(read_from_head=lambda *_: None))
    monkeypatch.setattr(LeaseTerms, "of", Mock())
    run = FakeRun(tmp_path, [])
    driver = launcher.DetachedLauncher(run.spec, run.folder, "", is_embedded=False)
    driver._ask_all = lambda *_: ({"worker-0": Mock()}, {"worker-0": True})
    driver._kill_all, driver._renew_idle_actors = Mock(), Mock()
    with suppress(ConnectionError), driver:
        assert driver.adopt(1)
        if has_begun:
            driver.write_record(None)
        raise ConnectionError
    assert driver._kill_all.called == has_begun


def test_a_seal_gets_the_last_passed_audit_even_if_a_driver_has_acknowledged_it():
    log, reports = ReportLog(), [ChecksPassed(1), ChecksPassed(2), *map(StateRestored, (2, 3))]
    for report in reports:
        log.append(report)
    log.acknowledge(3)
    assert log.for_seal() == [ChecksPassed(2), StateRestored(3)]


def test_reports_stay_until_they_are_acknowledged():
    log, reports = ReportLog(), [StateRestored(step) for step in range(4)]
    for report in reports:
        log.append(report)
    assert log.after(1) == reports[1:] and log.for_seal() == reports
    log.acknowledge(2)
    log.acknowledge(1)
    assert (log.for_seal(), log.after(3), log.after(4)) == (reports[2:], reports[3:], [])
