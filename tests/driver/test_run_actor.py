"""These tests call an actor's class directly, with a real lease whose threads do nothing."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from orchestrator.cluster import ray_internals
from orchestrator.cluster.lease import DriverLease, LeaseTerms
from orchestrator.cluster.report_log import ReportLog
from orchestrator.cluster.run_actor import OldEpoch, RunActor
from orchestrator.protocol.reports import StateRestored


class Waiter(RunActor):
    def wait(self, has_begun):
        self._wait_until(has_begun.set)  # This condition is never true.

    def echo(self, value):
        return value


def test_an_adoption_ends_the_old_drivers_calls_and_refuses_new_ones(tmp_path, monkeypatch):
    monkeypatch.setattr(ray_internals, "session_folder", lambda: str(tmp_path))
    for name in ("_watch", "_check_head"):
        monkeypatch.setattr(DriverLease, name, lambda _: None)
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


def test_reports_stay_until_they_are_acknowledged():
    log, reports = ReportLog(), [StateRestored(step) for step in range(4)]
    for report in reports:
        log.append(report)
    assert log.after(1) == reports[1:] and log.unacknowledged() == reports
    log.acknowledge(2)
    log.acknowledge(1)
    assert (log.unacknowledged(), log.after(3), log.after(4)) == (reports[2:], reports[3:], [])
