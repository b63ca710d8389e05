"""What a run's two logs say, taken together: its plans, and where its time went."""

from bisect import bisect_right
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from statistics import median
from typing import Any

Line = dict[str, Any]
KEPT = "Steps that were kept"


@dataclass
class Chapter:
    """One plan, and the steps that were made under it."""

    number: int
    plan: Line
    cause: str
    """`start`, `failure` or `resize`."""
    lines: list[Line] = field(default_factory=list)

    @property
    def step_seconds(self) -> float | None:
        """The first step warms up."""
        seconds = [line["step_seconds"] for line in self.lines[1:] or self.lines]
        return median(seconds) if seconds else None

    @property
    def memory_gib(self) -> float | None:
        return max((line["peak_memory_gib"] for line in self.lines), default=None)


@dataclass(frozen=True)
class Story:
    lines: list[Line]
    events: list[Line]

    @cached_property
    def curve(self) -> list[Line]:
        """If a step was redone, its last line counts."""
        by_step = {line["step"]: line for line in self.lines}
        return [by_step[step] for step in sorted(by_step)]

    @cached_property
    def status(self) -> str:
        ends = [event for event in self.events if event["kind"] in ("plan", "finish")]
        return ends[-1].get("status", "running") if ends else "running"

    @cached_property
    def chapters(self) -> list[Chapter]:
        chapters: list[Chapter] = []
        cause = "start"
        for event in self.events:
            if event["kind"] == "plan":
                chapters.append(
                    Chapter(len(chapters) + 1, event, "start" if "since" in event else cause)
                )
            cause = {"plan": "resize", "failure": "failure", "finish": "start"}.get(
                event["kind"], cause
            )
        times = [chapter.plan["time"] for chapter in chapters]
        for line in self.lines if chapters else ():
            chapters[max(bisect_right(times, line["time"]) - 1, 0)].lines.append(line)
        return chapters

    @cached_property
    def seconds(self) -> dict[str, float]:
        """While a driver was running."""
        spent: dict[str, float] = defaultdict(float, {KEPT: 0.0})
        kept = set(map(id, self.curve))
        waits = {"start": "Starting", "failure": "Recovering", "resize": "Resizing"}
        clock = 0.0
        for chapter in self.chapters:
            if chapter.cause == "start":
                clock = chapter.plan.get("since") or chapter.plan["time"]
            waiting = waits[chapter.cause]
            for line in chapter.lines:
                spent[waiting] += max(line["time"] - line["step_seconds"] - clock, 0)
                spent[KEPT if id(line) in kept else "Steps that were redone"] += line[
                    "step_seconds"
                ]
                clock, waiting = line["time"], "Evaluating, saving and snapshots"
        return dict(spent)

    @property
    def goodput(self) -> float:
        return self.seconds[KEPT] / (sum(self.seconds.values()) or 1)
