"""The report and the trackers."""

import json
import math
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from orchestrator import load_config, report
from orchestrator.cluster.gauges import MEANINGS
from orchestrator.record.folder import RunFolder
from orchestrator.record.story import Story
from orchestrator.record.trackers import Trackers
from strategies import Layout
from tests.support.browser import opened

HOSTILE = '"><img src=x onerror=alert(1)></title></td><script>alert(1)</script>'


def line(step, time, **more):
    usual = {"loss": 2 + 9 / math.sqrt(step), "step_seconds": 1.0, "tokens_per_second": 4e6}
    return {"step": step, "time": time, "gpus": 8, "peak_memory_gib": 60.0} | usual | more


def plan(time, step=0, layout=None, **more):
    layout = layout or Layout(stages=(4,))
    workers = [
        {"rank": rank, "node": f"{rank // 8:08x}", "host": HOSTILE, "pid": 1}
        | layout.position(rank)._asdict()
        for rank in range(layout.gpus)
    ]
    fields = {"layout": layout.to_dict(), "reason": HOSTILE, "workers": workers}
    return {"kind": "plan", "time": time, "step": step} | fields | more


def test_where_the_time_went():
    lines = [line(1, 11), line(2, 12), line(3, 13.5), line(3, 20), line(4, 25), line(5, 508)]
    events = [plan(9, since=0.5), {"kind": "failure"}, plan(15), plan(21), plan(505, since=500)]
    assert Story(lines, events).seconds == {
        "Steps that were kept": 5,
        "Steps that were redone": 1,
        "Starting": 9.5 + 7,
        "Evaluating, saving and snapshots": 0.5,
        "Recovering": 5.5,
        "Resizing": 4,
    }


def test_a_long_run_on_many_gpus_whose_names_are_markup(tmp_path):
    folder = RunFolder(tmp_path)
    folder.begin(load_config([f"run.dir={tmp_path}", "model.path=m" + HOSTILE]))
    layout = Layout(dp=16, pp=8, tp=8, stages=(10,) * 8)
    events = [plan(0, 0, layout, since=-60)]
    for step in range(5000, 100_000, 5000):
        failure = {"kind": "failure", "time": step + 0.1, "step": step, "detail": HOSTILE}
        events += [failure, plan(step + 0.2, step, layout)]
    lines = [line(step, step) for step in range(1, 100_001)]
    lines[7]["loss"], lines[77_777]["loss"] = None, 50.0
    for name, rows in {"events": events, "metrics": lines}.items():
        (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)) + '\n{"step": 1')
    page_file = report(load_config([f"run.dir={tmp_path}"]))
    assert page_file.stat().st_size < 1_500_000
    with opened(page_file) as page:
        assert page.locator("img, script").count() == 0
        assert page.locator("td.detail").first.inner_text() == HOSTILE
        assert page.locator("details[open] .node b").count() == 1024
        assert page.locator("svg").first.locator(".mark.failure").count() == 19
        spike, mean = (
            page.locator(f"svg .{name}").first.bounding_box() for name in ("band", "line")
        )
        assert spike["height"] > 1.5 * mean["height"] > 60
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def drive(folder, overrides, script):
    """One driver's life. A number is a restore, and a pair is a step with its loss."""
    failures = []
    trackers = Trackers(load_config(overrides), folder, "abc123", "run", failures.append)
    for entry in script:
        if isinstance(entry, int):
            trackers.tell("go_on_from", entry)
        else:
            trackers.tell("log", line(entry[0], 1e9, loss=entry[1]))
    trackers.close()
    return failures


def test_trackers_have_one_run_with_the_new_values_of_redone_steps(tmp_path, monkeypatch):
    settings = {"MODE": "offline", "ERROR_REPORTING": "false", "BASE_URL": "http://127.0.0.1:9"}
    for name, value in (settings | {"CACHE_DIR": tmp_path, "CONFIG_DIR": tmp_path}).items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    both = ["log.tensorboard=true", "log.wandb=mine"]
    assert drive(tmp_path, both, [0, (1, 5.5), (2, 9.0), (3, 9.0), 1, (2, 4.25), (3, 9.0)]) == []
    assert drive(tmp_path, both, [2, (3, 3.125)]) == []
    pytest.importorskip("wandb").teardown()

    scalars = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("loss")
    assert [(one.step, one.value) for one in scalars] == [(1, 5.5), (2, 4.25), (3, 3.125)]
    files = sorted(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert {file.name for file in files} == {"run-abc123.wandb"}
    logged = b"".join(map(Path.read_bytes, files))
    assert all(text in logged for text in (b"4.25", b"3.125", b"mine"))


def test_a_tracker_that_fails_is_named_once_and_raises_nothing(tmp_path):
    (tmp_path / "tensorboard").write_text("in the way")
    (failure,) = drive(tmp_path, ["log.tensorboard=true"], [0, (1, 1.0), (2, 1.0)])
    assert failure.startswith("TensorBoard failed, and the run goes on")


def test_the_grafana_dashboard_shows_every_metric():
    panels = json.loads((Path(__file__).parents[1] / "examples/grafana.json").read_text())["panels"]
    shown = {
        target["expr"].split("(")[2].partition("{")[0] for p in panels for target in p["targets"]
    }
    assert shown == {f"ray_orchestrator_{name}" for name in MEANINGS}
