"""report.html: one file, with no script and nothing from outside."""

import time
from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from orchestrator.config.words import counted, duration, in_bytes, numbered
from orchestrator.record import charts
from orchestrator.record.charts import Chart
from orchestrator.record.folder import REPORT, RunFolder
from orchestrator.record.story import Line, Story
from strategies import Layout

MOST_RANKS, MOST_PLANS, MOST_EVENTS, MOST_MARKS = 8192, 100, 200, 300
"""In all maps together; in the tables; on a chart. The latest are shown."""


def write_report(folder: RunFolder) -> None:
    config = folder.saved_config
    assert config
    story = Story(folder.lines("metrics.jsonl"), folder.lines("events.jsonl"))
    series = {
        name: [(line["step"], line[name]) for line in story.curve if name in line]
        for name in ("loss", "eval_loss", "tokens_per_second")
    }
    last = story.curve[-1] if story.curve else {}
    page = _template().render(
        name=folder.home.name,
        config=config,
        story=story,
        last=last,
        steps=story.chapters[-1].plan.get("steps") if story.chapters else None,
        series=series,
        loss=Chart.over(series["loss"] + series["eval_loss"], last.get("step", 1), from_zero=False),
        speed=Chart.over(series["tokens_per_second"], last.get("step", 1), from_zero=True),
        marks=_marks(story)[-MOST_MARKS:],
        chapters=story.chapters[-MOST_PLANS:],
        maps=_maps(story),
        events=[event for event in story.events if "detail" in event][-MOST_EVENTS:],
        failures=sum(event["kind"] == "failure" for event in story.events),
        now=time.time(),
    )
    folder.replace(REPORT, page)


def _marks(story: Story) -> list[tuple[str, int, str]]:
    """The kind, the step and the words."""
    marks = [("failure", e["step"], e["detail"]) for e in story.events if e["kind"] == "failure"]
    marks += [
        (chapter.cause, chapter.plan["step"], str(Layout.from_dict(chapter.plan["layout"])))
        for chapter in story.chapters[1:]
        if chapter.cause != "failure"
    ]
    return sorted(marks, key=lambda mark: mark[1])


def _maps(story: Story) -> dict[int, dict[tuple[str, str], list[Line]]]:
    """By plan: the workers on each node."""
    maps: dict[int, dict[tuple[str, str], list[Line]]] = {}
    ranks = 0
    for chapter in reversed(story.chapters[-MOST_PLANS:]):
        if (ranks := ranks + len(chapter.plan["workers"])) > MOST_RANKS and maps:
            break
        nodes = maps[chapter.number] = {}
        for worker in chapter.plan["workers"]:
            nodes.setdefault((worker["node"], worker["host"]), []).append(worker)
    return maps


@cache
def _template() -> jinja2.Template:
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(
        loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    helpers: dict[str, Any] = {
        "duration": duration,
        "counted": counted,
        "numbered": numbered,
        "source": lambda path: path.partition("?")[0].rstrip("/").rpartition("/")[2],
        "layout": Layout.from_dict,
        "gib": lambda size: in_bytes(size * 2**30),
        "number": lambda value: f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}",
        "clock": lambda when: time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(when)),
    }
    environment.filters |= helpers
    return environment.get_template("report.html.jinja", globals={"frame": charts})
