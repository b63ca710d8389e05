"""These tests cover the report of one run and the comparison of several, also in a browser."""

import json
import shutil
import time
from pathlib import Path

import pytest

from orchestrator import Result, UserError, load_config, report
from orchestrator.cli.main import main
from orchestrator.common.lock import FolderLock
from orchestrator.common.storage import as_path
from orchestrator.record import find_runs
from orchestrator.record.folder import RunFolder
from orchestrator.record.held_out import HeldOut
from orchestrator.record.metrics_table import read_metrics
from orchestrator.record.report import write_report
from orchestrator.record.timeline import Timeline
from strategies import Layout
from tests.support.browser import opened
from tests.support.records import MARKUP, evaluated_run, line, plan, write_run
from tests.support.s3 import serving_s3

RELEASED = Path(__file__).parents[1] / "released"
NAME = MARKUP.replace("/", "")


def report_of(folder):
    return report(load_config([f"run.dir={folder}"]))


def cells(page, table):
    rows = page.locator(f"{table} tr").all()
    return [[text.strip() for text in row.locator("td, th").all_inner_texts()] for row in rows]


def fits_a_phone(page):
    page.set_viewport_size({"width": 380, "height": 700})
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_only_the_damaged_lines_of_the_metrics_are_left_out(tmp_path):
    texts = [json.dumps(line(step, step, note=[1, "a"])).encode() for step in range(1, 41)]
    damaged = {3: b"", 4: b"\xff\0", 11: b"[1]", 19: texts[19][:30], 20: b'{"step": 21}'}
    damaged |= {30: texts[30].replace(b"8", b'"8"'), 39: texts[39][:-1]}
    (tmp_path / "log").write_bytes(b"\n".join(damaged.get(n, text) for n, text in enumerate(texts)))
    intact = [json.loads(text) for n, text in enumerate(texts) if n not in damaged]
    found = read_metrics(tmp_path / "log")[["step", "loss"]].tolist()
    assert found == [(one["step"], one["loss"]) for one in intact]


def test_the_timeline_splits_the_time_by_activity(tmp_path):
    lines = [line(1, 11), line(2, 12), line(3, 13.5), line(3, 20), line(4, 25), line(5, 508)]
    failure = {"kind": "failure", "time": 14, "step": 3, "detail": "Rank 0 died."}
    events = [plan(9, since=0.5), failure, plan(15), plan(21), plan(505, since=500)]
    assert Timeline.of(write_run(tmp_path, lines, events)).seconds == {
        "Steps that were kept": 5,
        "Steps that were redone": 1,
        "Starting": 9.5 + 7,
        "Evaluating, saving and snapshots": 0.5,
        "Recovering": 5.5,
        "Resizing": 4,
    }


def test_the_report_counts_the_drivers_that_were_lost(tmp_path):
    adopted = {"kind": "adopted", "time": 3.5, "step": 3, "detail": "This driver has taken over."}
    stopped = {"kind": "finish", "time": 6.5, "step": 6, "status": "stopped"}
    events = [plan(0, since=0), adopted, plan(4.5, 4), plan(5.5, 5, since=5), stopped]
    events.append(plan(7, 6, since=6.6))
    folder = write_run(tmp_path, [line(step, step) for step in range(1, 9)], events)
    assert Timeline.of(folder).lost_drivers == 2
    with opened(report_of(tmp_path)) as page:  # The last driver is dead too.
        assert "3\nlost drivers" in page.locator(".tiles").inner_text()
        assert page.locator("svg").first.locator(".mark.adopted").count() == 1


def test_a_long_run_on_many_gpus_whose_names_are_markup(tmp_path):
    folder = RunFolder(tmp_path)
    folder.begin(load_config([f"run.dir={tmp_path}", "model.path=m" + MARKUP]))
    layout = Layout(dp=16, pp=8, tp=8, stages=(10,) * 8)
    events = [plan(0, 0, layout, since=-60)]
    for step in range(5000, 100_000, 5000):
        failure = {"kind": "failure", "time": step + 0.1, "step": step, "detail": MARKUP}
        events += [failure, plan(step + 0.2, step, layout)]
    lines = [line(step, step) for step in range(1, 100_001)]
    lines[7]["loss"], lines[77_777]["loss"] = None, 50.0
    for name, rows in {"events": events, "metrics": lines}.items():
        (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)) + '\n{"step": 1')
    page_file = report(load_config([f"run.dir={tmp_path}"]))
    assert page_file.stat().st_size < 1_500_000
    with opened(page_file) as page:
        assert page.locator("img, script").count() == 0
        assert page.locator("td.detail").first.inner_text() == MARKUP
        assert page.locator("details[open] .node b").count() == 1024
        assert page.locator("svg").first.locator(".mark.failure").count() == 19
        spike, mean = (
            page.locator(f"svg .{name}").first.evaluate("shape => shape.getBBox().height")
            for name in ("band", "line")
        )
        assert spike > 1.5 * mean > 60
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


@pytest.mark.parametrize(
    ("losses", "finish", "answer", "words"),
    [
        ([3, 2, 1], {}, "Yes", "fell from 3.0000 before training to 1.0000 at step 20, the latest"),
        (
            [3, 2, 4],
            {"status": "done"},
            "No",
            "exported model. It was lowest at step 10, at 2.0000",
        ),
        ([3, 2, 4], {"status": "done", "exported_step": 10}, "Yes", "was 4.0000 at step 20."),
        ([3, 2, None], {"status": "failed"}, "No", "is not finite at step 20"),
        ([3], {}, "Unknown", "no later step has been evaluated"),
    ],
)
def test_the_verdict_is_about_the_exported_step(tmp_path, losses, finish, answer, words):
    folder = evaluated_run(tmp_path, losses, **finish)
    verdict = HeldOut.of(folder, Timeline.of(folder)).verdict()
    assert verdict[0] == answer and words in verdict[1]
    write_report(folder)
    assert words in (tmp_path / "report.html").read_text()


def test_a_fine_tune_shows_its_sources_answers_and_config_as_text(tmp_path):
    url = "https://me:HUSH@host/b.txt?token=HUSH"
    keys = {"data.path": [f"/a{MARKUP}", url], "submit.env": {"TOKEN": "HUSH"}}
    lines = [line(step, step, lr=step / 1e6, grad_norm=1.5, mfu=0.4) for step in range(1, 31)]
    before = {"time": 0, "step": 0, "kind": "evaluation"}
    for one, loss in zip([before, *lines[9::10]], [4.0, 3.0, 2.0, 2.5], strict=True):
        by_source = {f"/a{MARKUP}": loss - 1, url: 1 + one["step"] / 100}
        one |= {"eval_loss": loss, "eval_loss_by_source": by_source}
    finish = {"time": 30, "step": 30, "kind": "finish", "status": "done", "exported_step": 20}
    folder = write_run(tmp_path / NAME, lines, [plan(0), before, finish], keys)
    expected = "wide" * 300
    for step in (0, 10, 20, 30):
        samples = [{"prompt": MARKUP, "answer": f"{MARKUP}\n {step}", "expected": expected}]
        folder.samples(step, [*samples, {"prompt": "\ud800", "answer": "", "expected": None}])
    write_report(folder)
    assert "HUSH" not in (folder.path / "report.html").read_text()

    with opened(folder.path / "report.html") as page:
        assert page.locator("img, script").count() == 0 and page.title() == NAME
        verdict = page.locator(".verdict").inner_text()
        assert "Did tuning help? Yes." in verdict and "on 1 of the 2 sources" in verdict
        assert cells(page, ".sources")[1:] == [
            ["All sources", "4.0000", "2.0000", "-2.0000"],
            [f"/a{MARKUP}", "3.0000", "1.0000", "-2.0000"],
            ["https://***@host/b.txt?token=***", "1.0000", "1.2000", "+0.2000"],
        ]
        answers = page.locator(".sample").first.locator(".text")
        assert answers.all_inner_texts() == [MARKUP, f"{MARKUP}\n 0", f"{MARKUP}\n 20", expected]
        assert len({answer.bounding_box()["y"] for answer in answers.all()[1:]}) == 1
        assert json.loads(dict(cells(page, "h2 + .keys"))["data.path"])[0] == f"/a{MARKUP}"

        titles = " ".join(page.locator("figure h2").all_inner_texts())
        assert all(title in titles for title in ("Learning rate", "Gradient norm", "MFU"))
        chart = page.locator("figure", has_text="Held-out loss")
        dots = [(d.get_attribute("cx"), d.get_attribute("cy")) for d in chart.locator(".dot").all()]
        assert [x for x, _ in dots] == ["0.0%", "33.33%", "66.67%", "100.0%"]
        best, exported = chart.locator(".ring"), chart.locator(".mark.exported circle")
        assert (best.get_attribute("cx"), best.get_attribute("cy")) == dots[2]
        assert exported.get_attribute("cx") == dots[2][0] and fits_a_phone(page)


def test_a_live_page_reloads_in_place_and_stops_when_the_run_has_ended(tmp_path):
    folder = evaluated_run(tmp_path, [3, 2])
    assert "status dead" in report_of(tmp_path).read_text()
    with FolderLock(tmp_path):
        file = report_of(tmp_path)

    def wait_for_reload():
        with page.expect_event("load"):
            page.clock.fast_forward(10_000)

    with opened(file) as page:
        page.clock.install()
        page.reload()
        status, warning = page.locator(".status"), page.locator("#stale")
        assert status.inner_text() == "running" and warning.is_hidden()
        page.locator("#config summary").click()
        page.evaluate("scrollTo(0, 2000)")
        folder.metrics(line(11, 11))
        write_report(folder)
        wait_for_reload()
        assert "11 of 30" in page.locator(".tiles").inner_text()
        page.wait_for_function("() => scrollY == 2000", timeout=5000)

        page.clock.set_system_time(time.time() + 600)  # The driver has written nothing since.
        wait_for_reload()
        assert status.inner_text() == "not updated" and warning.is_visible()

        folder.event(11, "finish", status="stopped")
        write_report(folder)
        wait_for_reload()
        assert status.inner_text() == "stopped"
        assert page.locator("script, noscript, meta[http-equiv=refresh]").count() == 0


@pytest.fixture
def runs(tmp_path):
    runs = tmp_path / "runs"
    evaluated_run(runs / "2", [3, 1, 2, 2.5], {"optim.lr": 0.2}, status="done")
    evaluated_run(runs / "10", [3, 1e6, None], {"optim.lr": 0.1}, status="failed")
    evaluated_run(runs / "sweep" / NAME, [3, 2], {"optim.lr": 0.2, "model.path": MARKUP})
    write_report(RunFolder(runs / "sweep" / NAME))
    for name in ("cut", "lost"):
        shutil.copytree(runs / "2", runs / name)
    (runs / "cut/config.yaml").write_text("")
    (runs / "lost/run.json").unlink()
    (runs / "notes").mkdir()
    return runs


TABLE = [
    ["2", "0.2", "base", "done", "30", "3.6432", "2.5000", "1.0000", "10", "4,000,000"],
    ["10", "0.1", "base", "failed", "20 of 30", "4.0125", "not finite", "1000000.0000", "10"],
    ["cut", "", "", "damaged"],
    ["lost", "", "", "damaged"],
    [f"sweep/{NAME}", "0.2", MARKUP, "dead", "10 of 30", "4.8460", "2.0000", "2.0000", "10"],
]


def test_a_folder_of_runs_is_compared(runs, capsys):
    (runs / "report.html").write_text("mine")
    (runs / "10").symlink_to((runs / "10").rename(runs.parent / "on another disk"))
    shutil.copytree(runs / "2", runs / "notes/too/deep")
    assert report_of(runs) == report_of(runs) == runs / "report-2.html"
    assert (runs / "report.html").read_text() == "mine"
    said = " ".join(capsys.readouterr().out.split())
    assert "2 base 0.2 30 3.6432 2.5000 1.0000 10 4,000,000 done" in said
    assert "Run 2 has the lowest held-out loss: 1.0000 at step 10." in said
    assert "Run lost: Its run.json is missing." in said and "differ in model.path, so" in said

    with opened(runs / "report-2.html") as page:
        heading, *rows = [[row[0], row[2], row[1], *row[3:]] for row in cells(page, ".runs")]
        assert heading[:4] == ["run", "optim.lr", "model.path", "status"]
        assert [row[: len(wanted)] for row, wanted in zip(rows, TABLE, strict=True)] == TABLE
        assert page.locator("img, script").count() == 0 and page.locator("figure").count() == 1
        labels = page.locator("svg svg > title").all_text_contents()
        assert labels == ["10", f"sweep/{NAME}", "2"]
        best = page.locator("svg .c0 .line").evaluate("shape => shape.getBBox().height")
        assert best > 40, "the run that diverged does not flatten the others"
        link = page.locator("a").evaluate("link => link.href")
        assert link == (runs / "sweep" / NAME / "report.html").as_uri() and fits_a_phone(page)


def test_runs_in_s3_and_of_earlier_releases_are_compared(runs, capsys):
    shutil.copytree(RELEASED / "first/run", runs / "old")
    (runs / "sweep" / NAME / ".lease").write_text(json.dumps({"time": time.time()}))
    (runs / "2/model").mkdir()
    (runs / "2/model/export.json").write_text('{"step": 10}')
    with serving_s3():
        for file in filter(Path.is_file, runs.rglob("*")):
            as_path(f"s3://bucket/compared/{file.relative_to(runs)}").write_bytes(file.read_bytes())
        page = report_of("s3://bucket/compared")
        assert report_of("s3://bucket/compared/") == page and "A dashed line" in page.read_text()
        assert str(page) == "s3://bucket/compared/report.html"
        assert "at step 10, the exported" in report_of("s3://bucket/compared/2").read_text()
    statuses = [text.split()[-1] for text in capsys.readouterr().out.splitlines()[1:7]]
    assert statuses == ["done", "failed", "damaged", "damaged", "stopped", "running"]


def test_a_folder_without_runs_or_with_too_many_is_refused(runs, monkeypatch, capsys):
    for folder in ("notes", "absent", "2/run.json"):
        assert main(["report", f"run.dir={runs / folder}"]) == 2
        assert "is not a run" in capsys.readouterr().err
    monkeypatch.setattr(find_runs, "MAX_RUNS", 4)
    with pytest.raises(UserError, match="has over 4 runs"):
        report_of(runs)
    assert not list(runs.glob("*.html"))


@pytest.mark.parametrize("keys", [[], ["run.dir=runs"]])
def test_a_sweep_compares_its_own_runs_when_one_fails(tmp_path, monkeypatch, capsys, keys):
    def train(config):
        with RunFolder.open(config.run.dir) as folder:
            if config.optim.lr == 0.3:
                raise UserError("No layout fits.")
            keys = {"optim.lr": config.optim.lr}
            evaluated_run(folder.path, [3, 1 - config.optim.lr], keys, status="done")
        return Result(folder.uri, 10, 1.0)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("orchestrator.train", train)
    evaluated_run(tmp_path / "runs/earlier", [3, 0.1], status="done")
    assert main(["--multirun", "optim.lr=0.1,0.2,0.3,0.4", *keys]) == 2
    said = capsys.readouterr()
    rows = [text.split() for text in said.out.partition("Runs ")[2].splitlines()[1:4]]
    assert [(row[1], row[-1]) for row in rows] == [
        ("0.1", "done"),
        ("0.2", "done"),
        ("-", "started"),
    ]
    assert f"Run {rows[1][0]} has the lowest" in (tmp_path / "runs/report.html").read_text()
    assert "earlier" not in said.out and "No layout fits." in said.err
    RunFolder(tmp_path / "runs")  # The page does not keep a new run out of that folder.
