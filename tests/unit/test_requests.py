"""`stop` and `save` talk to the real controller on a fake cluster, through a real run folder."""

import errno
import json
import os
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest

from orchestrator import RunFailed, save, status, stop
from orchestrator.cli.main import main
from orchestrator.commands import request
from orchestrator.common.lock import FolderLock
from orchestrator.controller import events, inbox
from orchestrator.controller.actions import Notify
from orchestrator.controller.decide import decide
from orchestrator.controller.inbox import Inbox
from orchestrator.controller.stop import StoppedAtStart, StopSignal
from orchestrator.protocol.reports import SnapshotReplicated, SnapshotsStopped
from orchestrator.protocol.worker import Failure
from orchestrator.record.driver_file import DriverFile, list_requests
from orchestrator.record.folder import RunFolder
from tests.support.planning import virtual
from tests.support.records import line, plan, write_run
from tests.support.watched import WatchedRun, eventually, in_shell

A, B = virtual(1, 1)
NEEDS_BOTH = {"elastic.min_gpus": 2}


@pytest.fixture(autouse=True)
def quick_polls(monkeypatch):
    monkeypatch.setattr(inbox, "POLL_SECONDS", 0.005)
    monkeypatch.setattr(request, "POLL_SECONDS", 0.005)


@pytest.fixture
def new_run(tmp_path):
    return lambda nodes=(A, B), keys=None: WatchedRun(tmp_path / "run", nodes, keys).driving()


@pytest.fixture
def dead_run(tmp_path):
    saved = {"time": 2, "step": 1, "kind": "checkpoint", "path": "/c/1"}
    return write_run(tmp_path / "run", [line(1, 1), line(2, 2)], [plan(0), saved]).path


def asking(run, command, answers):
    return lambda: answers.append(run.ask(command))


def test_save_returns_while_the_run_goes_on_and_stop_returns_once_the_folder_is_free(new_run):
    asked = []
    with new_run() as run:
        run.cluster.before_step(3, asking(run, save, asked))
        run.cluster.before_step(6, lambda: asked[0].result())
        run.cluster.before_step(7, asking(run, stop, asked))
        run.run_to_the_end()
        assert not asked[1].done()
    saved, stopped = (future.result() for future in asked)
    assert (saved.state, saved.step, stopped.state, stopped.step) == ("running", 4, "stopped", 8)
    assert run.saved_steps == [4, 8] and len(run.plans) == 1
    assert Path(stopped.checkpoint) == run.spec.checkpoint_dir.latest()
    assert not list(run.folder.path.glob(".*"))


def test_saves_that_are_asked_at_once_share_a_checkpoint_and_a_later_one_gets_its_own(new_run):
    asked = []
    with new_run() as run:
        ask = asking(run, save, asked)
        run.cluster.before_step(3, lambda: (ask(), ask()))
        run.cluster.before_step(4, ask)
        run.cluster.before_step(8, lambda: [future.result() for future in asked])
        run.run_to_the_end()
    assert [future.result().step for future in asked] == [4, 4, 5]
    assert run.events("checkpoint", "step") == [4, 5, 10]


def test_two_stops_and_a_save_at_once_all_name_the_last_step(new_run):
    asked = []
    with new_run() as run:
        run.cluster.before_step(3, lambda: asked.extend(map(run.ask, (stop, save, stop))))
        run.run_to_the_end()
    assert [future.result().step for future in asked] == [4, 4, 4]


@pytest.mark.parametrize(("loses_snapshots", "expected"), [(False, 6), (True, 1)])
def test_a_save_that_a_failure_interrupts_is_made_by_the_next_workers(
    new_run, loses_snapshots, expected
):
    asked = []

    def fail():
        run.cluster.kill_worker(1)
        if loses_snapshots:
            run.cluster.lose_snapshots()

    with new_run() as run:
        run.cluster.before_step(5, asking(run, save, asked))
        run.cluster.before_step(6, fail)
        run.cluster.before_step(9, lambda: asked[0].result())
        run.run_to_the_end()
    assert asked[0].result().step == run.events("checkpoint", "step")[0] == expected


def test_a_stop_during_a_recovery_saves_the_snapshot_and_starts_no_workers(new_run):
    asked = []
    with new_run() as run:
        ask = asking(run, stop, asked)
        run.cluster.before_step(5, lambda: (run.cluster.kill_worker(1), ask()))
        run.run_to_the_end()
    assert asked[0].result().step == 4 and run.saved_steps == [4] and len(run.plans) == 1


def test_a_run_that_waits_for_gpus_says_so_has_saved_and_stops_at_once(new_run):
    asked, seen = [], []

    def look():
        seen.append(eventually(lambda: (s := status(run.run_dir)).state == "waiting" and s))
        asked.append(run.ask(save))
        run.cluster.after_seconds(5, lambda: (asked[0].result(), asked.append(run.ask(stop))))

    with new_run(keys=NEEDS_BOTH) as run:
        run.cluster.before_step(5, partial(run.cluster.kill_node, B.id))
        run.cluster.after_seconds(60, look)
        run.run_to_the_end()
    outcomes = [(future.result().state, future.result().step) for future in asked]
    assert outcomes == [("waiting", 4), ("stopped", 4)]
    assert run.events("waiting", "detail") == [seen[0].detail] and "min_gpus" in seen[0].detail


def test_a_run_that_has_waited_is_running_again_when_its_node_returns(new_run):
    def wait_for(state):
        return lambda: eventually(lambda: status(run.run_dir).state == state)

    with new_run(keys=NEEDS_BOTH) as run:
        run.cluster.before_step(5, partial(run.cluster.kill_node, B.id), wait_for("running"))
        run.cluster.after_seconds(60, wait_for("waiting"))
        run.cluster.after_seconds(61, partial(run.cluster.add_node, replace(B, id="new")))
        run.run_to_the_end()
    assert status(run.run_dir).state == "done" and len(run.events("waiting", "step")) == 1


def test_a_new_run_that_waits_for_its_first_gpus_is_seen_and_stopped(new_run):
    asked = []

    def look():
        eventually(lambda: status(run.run_dir).state == "waiting")
        asked.append(run.ask(save))
        run.cluster.after_seconds(5, lambda: (asked[0].result(), asked.append(run.ask(stop))))

    with new_run([A], NEEDS_BOTH) as run:
        run.cluster.after_seconds(5, look)
        run.run_to_the_end()
    assert [future.result().step for future in asked] == [0, 0]
    assert [event["kind"] for event in run.posted] == ["waiting"]
    assert list(run.folder.path.iterdir()) == []


def test_a_stop_while_the_run_starts_trains_no_step(new_run):
    with new_run() as run:
        run.stop.raise_if_asked()
        stopped = run.ask(stop)
        with pytest.raises(StoppedAtStart):
            eventually(run.stop.raise_if_asked)
        run.run_to_the_end()
    assert stopped.result().step == 0 and run.cluster.executed == []


def test_requests_that_come_while_the_run_finishes_wait_for_its_end(new_run):
    with new_run() as run:
        run.run_to_the_end()
        asked = [run.ask(stop), run.ask(save)]
    assert {(future.result().state, future.result().step) for future in asked} == {("done", 10)}


def test_a_save_fails_on_a_full_disk_and_a_stop_waits_for_space(new_run, capsys):
    asked = []

    def make_room():
        eventually(lambda: "No space left" in (status(run.run_dir).detail or ""))
        assert status(run.run_dir).state == "waiting" and not asked[1].done()
        run.cluster.is_disk_full = False

    with new_run() as run:
        run.cluster.is_disk_full = True
        run.cluster.before_step(2, asking(run, save, asked))
        run.cluster.before_step(5, lambda: asked[0].exception())
        run.cluster.before_step(6, asking(run, stop, asked))
        sleep = run.clock.sleep
        run.clock.sleep = lambda s: (make_room() if s == 2 else None, sleep(s))
        run.run_to_the_end()
    with pytest.raises(RunFailed, match=r"Step 3 cannot be saved in .*: No space left"):
        asked[0].result()
    assert asked[1].result().step == 7 and len(run.events("waiting", "step")) == 1


def test_a_stop_says_why_the_run_failed_instead(new_run):
    asked = []
    with new_run() as run:
        run.cluster.before_step(3, asking(run, stop, asked))
        run.cluster.before_step(4, partial(run.cluster.fail, Failure("error", "A bug.")))
        run.run_to_the_end()
    with pytest.raises(RunFailed, match=r"failed at step 3. Its last .* step 3.\nA bug"):
        asked[0].result()
    assert stop(run.run_dir).state == save(run.run_dir).state == "failed"


def test_ctrl_c_ends_the_waiting_and_the_request_stands(new_run, monkeypatch, capsys):
    def interrupt(_):
        raise KeyboardInterrupt

    with new_run() as run:
        monkeypatch.setattr(request, "time", type("T", (), vars(time) | {"sleep": interrupt}))
        assert main(["stop", f"run.dir={run.run_dir}"]) == 130
        assert "will still stop" in capsys.readouterr().out
        eventually(lambda: run.stop.requested)
    assert list_requests(run.folder.path) == []


@pytest.mark.parametrize("command", ["stop", "save"])
def test_a_dead_run_is_an_error_and_gets_no_request(dead_run, command, capsys):
    DriverFile("a", "elsewhere", 1, 0, 0).write(dead_run)
    assert main([command, f"run.dir={dead_run}", "--json"]) == 1
    out, error = capsys.readouterr()
    assert out == "" and "has died" in error and "checkpoint has step 1" in error
    assert list_requests(dead_run) == []


def frozen_driver(folder, **fields):
    """Returns the lock of a driver that takes no request, and a `stop` that has asked it."""
    (lock := FolderLock(folder)).acquire()
    DriverFile("old", os.uname().nodename, 1, 0, time.time(), **fields).write(folder)
    future = in_shell(stop, folder)
    eventually(lambda: list_requests(folder))
    return lock, future


@pytest.mark.parametrize("is_job", [False, True])
def test_a_request_to_a_driver_that_died_never_stops_a_resume(dead_run, is_job):
    lock, future = frozen_driver(dead_run, is_job=is_job)
    (left,) = list_requests(dead_run)
    lock.release()
    signal = StopSignal(None)
    with RunFolder.open(str(dead_run)) as folder, signal.inbox.serving(folder):
        with pytest.raises(RunFailed, match=r"has died|Another driver has taken"):
            future.result()
        (dead_run / left.file_name).touch()  # A `stop` that was killed leaves its request.
        signal.inbox.poll()
        assert not signal.requested
    assert list_requests(dead_run) == []


def test_a_stop_follows_a_driver_that_its_job_starts_again(dead_run, monkeypatch):
    lock, future = frozen_driver(dead_run, is_job=True)
    lock.release()
    monkeypatch.setattr(inbox, "job_name", lambda: "job")
    with RunFolder.open(str(dead_run)) as folder, (restarted := Inbox()).serving(folder):
        eventually(lambda: restarted.is_stop_asked)
        folder.event(2, "checkpoint", path="/c/2")
        folder.event(2, "finish", status="stopped")
    assert future.result().step == 2


def test_the_driver_of_an_earlier_release_cannot_be_asked(dead_run, monkeypatch):
    monkeypatch.setattr(request, "SILENT_SECONDS", 0)
    with FolderLock(dead_run), pytest.raises(RunFailed, match="Send it SIGTERM"):
        stop(dead_run)


def test_a_folder_that_fails_for_a_while_loses_no_answer(new_run, monkeypatch, capsys):
    write, failures, asked = DriverFile.write, [], []

    def write_every_third(file, folder):
        failures.append(len(failures) % 3)
        if failures[-1]:
            raise OSError(errno.EIO, "Input/output error")
        write(file, folder)

    monkeypatch.setattr(DriverFile, "write", write_every_third)
    with new_run() as run:
        command = lambda folder: main(["save", f"run.dir={folder}", "--json"])  # noqa: E731
        run.cluster.before_step(3, asking(run, command, asked))
        run.cluster.before_step(6, lambda: asked[0].result())
        run.run_to_the_end()
    assert any(failures) and json.loads(capsys.readouterr().out)["step"] == 4


def test_events_say_when_snapshots_stop_and_when_they_work_again(new_run):
    with new_run() as run:
        reports = [SnapshotsStopped("The store is full."), *[SnapshotReplicated()] * 2]
        for step, report in enumerate(reports, 3):
            run.cluster.before_step(step, lambda r=report: run.cluster.reports.append(r))
        run.run_to_the_end()
    assert (run.events("unprotected", "step"), run.events("protected", "step")) == ([2], [3])

    state, kinds = run.controller.state, []
    no_room, room = replace(state.plan, snapshots_fit=False), state.plan
    for event in *map(events.GenerationStarted, (no_room, no_room, room)), SnapshotReplicated():
        state, todo = decide(state, event, 0)
        kinds.append([action.kind for action in todo if isinstance(action, Notify)])
    assert kinds == [["unprotected"], [], [], ["protected"]]
