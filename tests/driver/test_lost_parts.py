"""A driver's launcher and its collector of logs meet a lost head, a lost node or expired leases."""

import threading
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import ray

from orchestrator.cluster import launcher, lease, ray_internals, run_files
from orchestrator.cluster.snapshots import orphaned, reader
from orchestrator.record.folder import RunFolder
from orchestrator.record.status import read_status
from orchestrator.state.snapshot_index import ShardLocation
from tests.support.drivers import wait_until
from tests.support.fake_cluster import FakeRun


@pytest.fixture
def head(monkeypatch):
    """This is the key-value store of a head that has no actors."""
    stored = {}
    monkeypatch.setattr(ray_internals, "read_from_head", lambda _, key, __: stored.get(key))
    monkeypatch.setattr(ray_internals, "write_to_head", lambda _, k, v, __: stored.update({k: v}))
    monkeypatch.setattr(ray, "get_runtime_context", lambda: SimpleNamespace(get_job_id=str))
    monkeypatch.setattr(launcher.DetachedLauncher, "names", lambda _: [])
    return stored


def test_actors_save_on_one_board_whichever_of_their_drivers_they_last_heard(
    tmp_path, head, monkeypatch
):
    run, boards = FakeRun(tmp_path, []), []

    def terms_of_next_driver(*, starts_new_actors):
        with launcher.DetachedLauncher(run.spec, run.folder, "", is_embedded=False) as driver:
            if starts_new_actors:
                driver.retire(1)
            return driver._terms

    monkeypatch.setattr(orphaned, "JointSave", lambda _, board, *__: boards.append(board) or Mock())
    store = orphaned.OrphanedStore(lambda: [Mock(recent=[])], Mock())
    for starts_new_actors in (True, False, False, True):
        store.save(terms_of_next_driver(starts_new_actors=starts_new_actors), lease.Expiry("test"))
    first, second, third, of_new_actors = (board.folder for board in boards)
    assert first == second == third != of_new_actors


def test_a_driver_says_that_its_head_is_lost_and_so_does_status(tmp_path, head, monkeypatch):
    monkeypatch.setattr(lease, "HEAD_LOST_SECONDS", 0.3)
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.01)
    monkeypatch.setattr(lease, "TICK_SECONDS", 0.01)
    run, answers = FakeRun(tmp_path, []), threading.Event()
    driver = launcher.DetachedLauncher(run.spec, run.folder, "", is_embedded=False)
    driver.on_head_silent = run.controller.note_head_silent
    with RunFolder.open(str(tmp_path)) as folder, run.stop.inbox.serving(folder), driver:
        # A call to a lost head can outlast its timeout.
        monkeypatch.setattr(ray_internals, "read_from_head", lambda *_: answers.wait() and None)
        try:
            wait_until(lambda: read_status(tmp_path).state == "waiting", "status shows it", 10)
            assert "Ray's head does not answer" in (detail := read_status(tmp_path).detail)
            assert detail in run.display.text
        finally:
            answers.set()
        wait_until(lambda: read_status(tmp_path).state == "running", "the head is back")


def test_the_logs_of_a_node_are_not_waited_for_once_it_is_lost(tmp_path, monkeypatch):
    waited, lost = [], set()

    def wait(calls, num_returns, timeout):
        """The node `b` never answers, and the controller notices that during the first wait."""
        if "b" in calls:
            waited.append(timeout)
            lost.add("b")
        return [call for call in calls if call != "b"], []

    task = SimpleNamespace(remote=lambda _token, node, _copied: node)
    monkeypatch.setattr(run_files, "_read_on_node", Mock(options=lambda **_: task))
    monkeypatch.setattr(run_files, "on_node", lambda _: {})
    monkeypatch.setattr(ray_internals, "session_folder", lambda: str(tmp_path))
    monkeypatch.setattr(ray, "wait", wait)
    monkeypatch.setattr(ray, "get", lambda node: [run_files.Block(node, node, 0, b"last words")])
    collector = run_files.FileCollector()
    collector.lost_nodes = lambda: lost
    collector.collect(tmp_path, ["a", "b"])
    collector.collect(tmp_path)
    assert (tmp_path / "a").read_text() == "last words" and 0 < sum(waited) < 1


@pytest.mark.parametrize("broken_calls", [1, 2])
def test_a_read_on_a_broken_connection_is_repeated_once(monkeypatch, broken_calls):
    broken = ray.exceptions.ActorUnavailableError("Connection reset by peer", None)
    monkeypatch.setattr(ray, "get", Mock(side_effect=[broken] * broken_calls + [["array"]]))
    monkeypatch.setattr(ray, "get_runtime_context", lambda: SimpleNamespace(get_node_id=str))
    monkeypatch.setattr(reader, "finished", lambda calls, _: list(calls))
    store, wanted = Mock(), [(ShardLocation("far", "chunk", 0), (slice(0, 4),))]
    arrays = reader.fetch({"far": store}, lambda: False, wanted)
    if broken_calls == 1:
        assert list(arrays) == ["array"]
    else:
        with pytest.raises(ray.exceptions.ActorUnavailableError):
            list(arrays)
    assert store.read.remote.call_count == 2
