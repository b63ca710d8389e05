"""A whole run is watched, saved and stopped from another process, and then resumed."""

import json
import os
import signal

from orchestrator import save, status, stop
from orchestrator.cli.main import main
from orchestrator.record.driver_file import DriverFile, Request
from tests.support.drivers import curve, events
from tests.support.hooks import hook
from tests.support.web import SECRET


def test_status_save_stop_and_a_resume_keep_the_curve_and_reach_the_webhook(
    cluster, start, undisturbed, capsys
):
    def reaches(run, state):
        return run.until(
            lambda: (
                DriverFile.read(run.folder) and (now := status(run.folder)).state == state and now
            ),
            f"the state {state}",
        )

    cluster.add_node(1)
    with hook() as server:
        keys = ["strategy=zero1", "elastic.min_gpus=2", f"log.webhook={server.url}"]
        with start(*keys, *undisturbed.overrides) as first:
            folder = first.folder
            assert reaches(first, "waiting").step == save(folder).step == 0
            cluster.add_node(1)
            workers = first.trains_on(2)["workers"]

            before = status(folder)
            assert (before.state, before.pid) == ("running", first.process.pid)
            assert before.loss == curve(folder)[before.step - 1]["loss"] and before.seconds_left
            saved = save(folder)
            assert saved.step > before.step and saved.state == "running"
            assert (folder / f"checkpoints/step-{saved.step:08d}").samefile(saved.checkpoint)
            first.step(saved.step + 4)
            assert len(events(folder, "plan")) == len(events(folder, "checkpoint")) == 1

            stale = Request.new("stop", DriverFile.read(folder))
            os.kill(workers[1]["pid"], signal.SIGKILL)  # The stop comes during the recovery.
            first.event("failure")
            stopped = stop(folder)
            first.ends_with(0)
        assert stopped.state == "stopped" and saved.step <= stopped.step <= len(curve(folder))
        capsys.readouterr()
        assert main(["status", f"run.dir={folder}", "--json"]) == 0
        assert json.loads(capsys.readouterr().out)["checkpoint_step"] == stopped.step

        (folder / stale.file_name).touch()
        with start(keys[-1]) as second:
            second.step(len(curve(folder)) + 4)
            last = stop(folder)
            second.ends_with(0)

    assert last.step == len(curve(folder)) == events(folder, "finish")[-1]["step"]
    undisturbed.assert_same(folder)
    undisturbed.assert_same_state(folder / f"checkpoints/step-{last.step:08d}")
    posted = [(event["kind"], event["step"], event["run"]) for event in server.events]
    finishes = [("finish", step, "run") for step in (stopped.step, last.step)]
    assert posted[0] == ("waiting", 0, "run")
    assert [each for each in posted if each[0] == "finish"] == finishes
    files = [file for file in folder.rglob("*") if file.is_file()]
    assert not [file for file in files if SECRET.encode() in file.read_bytes()]
    assert SECRET not in first.output + second.output
