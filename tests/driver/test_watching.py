"""`status`, `stop` and `save` reach a run in S3, and a run that is still tokenising its data."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
from s3fs import S3FileSystem

from orchestrator import UserError, load_config, save, status, stop, train
from orchestrator.commands.setup.cache_finder import CacheFinder
from orchestrator.common import storage
from orchestrator.common.storage import as_path
from orchestrator.controller import inbox
from orchestrator.record.driver_file import DriverFile
from orchestrator.state.checkpoint_dir import LocalCheckpointDir
from tests.support.hooks import hook
from tests.support.planning import virtual
from tests.support.records import plan
from tests.support.s3 import serving_s3
from tests.support.watched import WatchedRun, eventually, in_shell

URL = "s3://bucket/watched/run"


def test_a_run_in_s3_answers_once_its_checkpoint_is_committed(tmp_path, monkeypatch):
    monkeypatch.setattr(inbox, "REMOTE_POLL_SECONDS", 0.05)
    monkeypatch.setattr(storage, "FIRST_BACKOFF_SECONDS", 0.05)
    asked, seen, commit, refusals = [], [], LocalCheckpointDir.commit, [OSError("It is down.")] * 3

    def commit_after_an_outage(*args):
        if refusals:
            assert not asked[0].done()
            raise refusals.pop()
        return commit(*args)

    monkeypatch.setattr(LocalCheckpointDir, "commit", commit_after_an_outage)
    with serving_s3():
        with pytest.raises(UserError, match="no bucket"):
            status("s3://other/run")
        with pytest.raises(UserError, match="does not exist"):
            stop(URL)
        with WatchedRun(tmp_path, virtual(1, 1)).driving(URL) as run:
            assert (status(URL).state, status(URL).step) == ("running", 0)
            run.cluster.before_step(3, lambda: asked.append(run.ask(save)))
            run.cluster.before_step(5, lambda: seen.extend([asked[0].result(), status(URL)]))
            run.cluster.before_step(7, lambda: asked.append(run.ask(stop)))
            run.run_to_the_end()
            ended = DriverFile.read(as_path(URL))
        saved, live = seen
        assert not refusals and saved.step == 4 and saved.checkpoint.endswith("step-00000004")
        assert (live.state, live.step, live.loss, live.checkpoint_step) == ("running", 4, 1 / 4, 4)
        assert (asked[1].result().state, asked[1].result().step) == ("stopped", 8)
        assert [(str(each.run_dir), each.step) for each in status("s3://bucket/watched")] == [
            (URL, 8)
        ]
        assert not [path for path in as_path(URL).iterdir() if path.name.startswith(".")]

        replace(ended, started_at=2**32).write(as_path(URL))  # A later driver has been killed.
        assert status(URL).state == "dead"


def test_status_reads_files_in_s3_that_the_driver_replaces_meanwhile(monkeypatch):
    info, replaced = S3FileSystem._info, []

    async def info_and_replace(fs, path, *args, **options):
        found = await info(fs, path, *args, **options)
        if (name := path.rpartition("/")[2]) in texts:
            replaced.append(name)
            await fs._pipe_file(path, texts[name] + b" " * len(replaced))
        return found

    with serving_s3():
        DriverFile("a", "host", 7, 0, 0).write(folder := as_path("s3://bucket/replaced"))
        (folder / ".lease").write_text(json.dumps({"time": 2**32}))
        (folder / "plan.json").write_text(json.dumps(plan(0, steps=9)))
        texts = {path.name: path.read_bytes() for path in folder.iterdir()}
        monkeypatch.setattr(S3FileSystem, "_info", info_and_replace)
        S3FileSystem.clear_instance_cache()  # An instance binds its methods when it is made.
        found = status(str(folder))
        S3FileSystem.clear_instance_cache()
    assert (found.state, found.pid, found.steps) == ("running", 7, 9)
    assert set(replaced) == set(texts)


def test_stop_ends_a_new_run_that_is_tokenising(tmp_path, monkeypatch):
    folder, asked, stoppable = tmp_path / "run", [], CacheFinder._stoppable

    def slowly(finder, progress):
        asked.append(in_shell(stop, folder))
        report = stoppable(finder, progress)
        return lambda done: eventually(lambda: report(done))

    monkeypatch.setattr(CacheFinder, "_stoppable", slowly)
    monkeypatch.chdir(tmp_path)
    Path("a.txt").write_text("The keeper counts the ships.\n" * 100)
    with hook() as server:
        keys = ["data.path=a.txt", "cluster.device=cpu", f"log.webhook={server.url}"]
        result = train(load_config([*keys, f"run.dir={folder}"]))
    assert (result.status, result.step, result.signal) == ("stopped", 0, None)
    assert (asked[0].result().state, asked[0].result().step) == ("stopped", 0)
    assert [event["text"] for event in server.events] == ["The run run has stopped."]
