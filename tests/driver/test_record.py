"""These tests cover the text tables and the trackers."""

import json
import math
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from orchestrator import load_config
from orchestrator.cluster.metrics import DESCRIPTIONS
from orchestrator.record.display import Display, table_lines
from orchestrator.record.folder import RunFolder
from orchestrator.record.trackers import Trackers
from strategies import Layout
from tests.support.records import MARKUP, line, plan


def test_metrics_keep_what_a_callback_adds_and_have_null_for_nan(tmp_path):
    folder = RunFolder(tmp_path)
    folder.metrics({"step": 1, "loss": math.nan, "sample": "NaN", "norms": [2.5, math.inf]})
    written = (tmp_path / "metrics.jsonl").read_text()
    assert json.loads(written) == {"step": 1, "loss": None, "sample": "NaN", "norms": [2.5, None]}


def test_tables_align_their_cells_and_keep_them_as_plain_text():
    text = "[red]x[/] :smile: " + "long " * 100 + "end"
    assert table_lines([["1", text], ["日本", "[/]"]]) == [f"   1  {text}", "日本  [/]"]


def test_the_display_lists_the_tp_groups_of_a_plan_and_cuts_a_long_list(capsys):
    def lines(dp):
        workers = plan(0, layout=Layout(dp=dp, tp=2, stages=(4,)))["workers"]
        Display().plan("title", "reason", ["layers 0-3"], workers)
        return [line.strip() for line in capsys.readouterr().out.splitlines()[2:]]

    assert lines(dp=2) == [
        f"node 00000000 on {MARKUP}",
        "replica 0  stage 0 (layers 0-3)  TP group of ranks 0-1",
        "replica 1  stage 0 (layers 0-3)  TP group of ranks 2-3",
    ]
    assert lines(dp=64)[16:] == ["... events.jsonl lists every rank"]


def run_trackers(folder, overrides, script):
    """Runs the trackers of one driver. In `script`, a number resumes and (step, loss) is logged."""
    failures = []
    trackers = Trackers(load_config(overrides), folder, "abc123", "run", failures.append)
    for entry in script:
        if isinstance(entry, int):
            trackers.call("resume_from", entry)
        elif isinstance(entry, dict):
            trackers.call("log", entry)
        else:
            trackers.call("log", line(entry[0], 1e9, loss=entry[1], from_a_callback="text"))
    trackers.close()
    return failures


def test_trackers_have_one_run_with_the_new_values_of_redone_steps(tmp_path, monkeypatch):
    settings = {"MODE": "offline", "ERROR_REPORTING": "false", "BASE_URL": "http://127.0.0.1:9"}
    for name, value in (settings | {"CACHE_DIR": tmp_path, "CONFIG_DIR": tmp_path}).items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    both = ["log.tensorboard=true", "log.wandb=mine", "data.path=http://me:HUSH@host/a?key=HUSH"]
    monkeypatch.setattr("sys.argv", ["orchestrator", *both])
    before = {"step": 0, "time": 1e9, "eval_loss_by_source": {"/data/a.txt": 6.375}}
    script = [0, before, (1, 5.5), (2, 9.0), (3, 9.0), 1, (2, 4.25), (3, 9.0)]
    assert run_trackers(tmp_path, both, script) == []
    assert run_trackers(tmp_path, both, [2, (3, 3.125)]) == []
    pytest.importorskip("wandb").teardown()

    board = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    scalars, (source,) = map(board.Scalars, ("loss", "eval_loss_by_source/data/a.txt"))
    assert (source.step, source.value) == (0, 6.375)
    assert [(one.step, one.value) for one in scalars] == [(1, 5.5), (2, 4.25), (3, 3.125)]
    files = sorted(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert {file.name for file in files} == {"run-abc123.wandb"}
    logged = b"".join(map(Path.read_bytes, files))
    assert all(text in logged for text in (b"4.25", b"3.125", b"mine", b"***@host/a?key=***"))
    assert b"eval_loss_by_source/data/a.txt" in logged and b"6.375" in logged
    assert not [f for f in tmp_path.rglob("*") if f.is_file() and b"HUSH" in f.read_bytes()]


def test_a_tracker_that_fails_is_named_once_and_raises_nothing(tmp_path):
    (tmp_path / "tensorboard").write_text("in the way")
    (failure,) = run_trackers(tmp_path, ["log.tensorboard=true"], [0, (1, 1.0), (2, 1.0)])
    assert failure.startswith("TensorBoard failed, and the run goes on")


def test_the_grafana_dashboard_shows_every_metric():
    panels = json.loads((Path(__file__).parents[2] / "examples/grafana.json").read_text())["panels"]
    shown = {
        target["expr"].split("(")[2].partition("{")[0] for p in panels for target in p["targets"]
    }
    assert shown == {f"ray_orchestrator_{name}" for name in DESCRIPTIONS}
