"""A driver's launcher and its collector of logs meet a lost head, a lost node or expired leases."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import ray

from orchestrator.cluster import launcher, lease, orphans, ray_internals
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

    monkeypatch.setattr(orphans, "JointSave", lambda _, board, *__: boards.append(board) or Mock())
    store = orphans.OrphanedStore(Mock(chunks=lambda: [Mock(recent=[])]))
    for starts_new_actors in (True, False, False, True):
        store.save(terms_of_next_driver(starts_new_actors=starts_new_actors), lease.Expiry("test"))
    first, second, third, of_new_actors = (board.folder for board in boards)
    assert first == second == third != of_new_actors
