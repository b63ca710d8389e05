"""What the user sees: a progress bar on a terminal, and plain lines anywhere else."""

import os
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from datetime import timedelta
from itertools import groupby
from pathlib import Path
from statistics import median
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeRemainingColumn

from orchestrator.config.places import is_url
from orchestrator.config.words import in_bytes

SECONDS_BETWEEN_LINES = 5
PLACEMENT_LINES = 16


class _Console(Console):
    def print(self, *args: Any, **options: Any) -> None:
        with suppress(OSError):  # a log on a full disk is no reason to end a run
            super().print(*args, **options)

    def on_broken_pipe(self) -> None:
        """Ctrl-C ends `tee` too, and the run still has to save. rich's own answer is to exit."""
        self.quiet = True
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())


class Display:
    def __init__(self, *, quiet: bool = False) -> None:
        # No markup: paths and messages hold users' text.
        self._console = _Console(
            markup=False, highlight=False, emoji=False, soft_wrap=True, quiet=quiet
        )
        self._bar: Progress | None = None
        self._recent: deque[float] = deque(maxlen=20)
        self._last_line = -float("inf")

    def say(self, text: str, topic: str = "") -> None:
        self._console.print(f"{topic:<7} {text}".replace("\n", f"\n{'':8}") if topic else text)

    def relay(self, text: str) -> None:
        self._console.out(text, end="")

    @property
    def _is_live(self) -> bool:
        return self._console.is_terminal and not self._console.is_dumb_terminal

    def sample(self, stretches: Sequence[tuple[str, bool]]) -> None:
        """A row as the model sees it."""
        shown = [f"⟦{_brief(text)}⟧" if taught else _brief(text) for text, taught in stretches[:8]]
        self.say(
            f"{''.join(shown)}{' …' * (len(stretches) > 8)}\nThe loss falls on ⟦this⟧.", "Sample"
        )

    @contextmanager
    def working(self, what: str, total_bytes: int) -> Iterator[Callable[[int], None]]:
        """Gives a function that is to be told how many bytes are done."""
        last_line = time.monotonic()
        columns = TextColumn(what), BarColumn(), DownloadColumn(True), TimeRemainingColumn()
        bar = Progress(*columns, console=self._console, transient=True, auto_refresh=False)
        task = bar.add_task("", total=total_bytes)

        def tell(done: int) -> None:
            nonlocal last_line
            if self._is_live:
                bar.update(task, completed=done, refresh=True)
            elif time.monotonic() - last_line >= SECONDS_BETWEEN_LINES:
                last_line = time.monotonic()
                self.say(f"{what}: {in_bytes(done)} of {in_bytes(total_bytes)}")

        with bar if self._is_live else nullcontext():
            yield tell

    def plan(self, title: str, reason: str, stages: Sequence[str], workers: list[Any]) -> None:
        """A line for each TP group, under the name of its node."""
        lines = []
        first_rank = {worker["node"]: worker["rank"] for worker in reversed(workers)}
        by_node = sorted(workers, key=lambda worker: first_rank[worker["node"]])
        for (node, host), here in groupby(by_node, key=lambda w: (w["node"], w["host"])):
            lines.append(f"node {node[:8]} on {host}")
            for (dp, pp, cp), group in groupby(here, key=lambda w: (w["dp"], w["pp"], w["cp"])):
                ranks = [worker["rank"] for worker in group]
                part = f"  part {cp} of each sequence" if workers[-1]["cp"] else ""
                who = (
                    f"TP group of ranks {ranks[0]}-{ranks[-1]}" if ranks[1:] else f"rank {ranks[0]}"
                )
                lines.append(f"  replica {dp}  stage {pp} ({stages[pp]}){part}  {who}")
        if len(lines) > PLACEMENT_LINES + 1:
            lines[PLACEMENT_LINES:] = ["  ... events.jsonl lists every rank"]
        self.say("\n".join([title, reason, *lines]), "Plan")

    def step(self, metrics: dict[str, Any], steps: int) -> None:
        step = metrics["step"]
        self._recent.append(metrics["step_seconds"])
        count = f"step {step:>{len(str(steps))}}/{steps}"
        figures = f"loss {metrics['loss']:.4f}  {metrics['tokens_per_second']:,.0f} tokens/s"
        if later := list(self._recent)[1:]:  # A plan's first step may take minutes to compile.
            figures += f"  {timedelta(seconds=round(median(later) * (steps - step)))} left"
        if "eval_loss" in metrics:
            self.say(f"{count}  held-out loss {metrics['eval_loss']:.4f}")
        if metrics.get("skipped"):
            self.say(f"Step {step} changed nothing, as its gradient was not finite.")
        if self._is_live:
            bar = self._bar or self._start_bar(steps)
            bar.update(bar.task_ids[0], completed=step, description=count, figures=figures)
        elif step == steps or time.monotonic() - self._last_line >= SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            self.say(f"{count}  {figures}")

    def end_steps(self) -> None:
        if self._bar:
            self._bar.stop()
        self._bar = None
        self._recent.clear()

    def _start_bar(self, steps: int) -> Progress:
        columns = (
            TextColumn("{task.description}"),
            BarColumn(),
            TextColumn("{task.fields[figures]}"),
        )
        self._bar = Progress(*columns, console=self._console, refresh_per_second=4)
        self._bar.add_task("", total=steps, figures="")
        self._bar.start()
        return self._bar


def short(path: Path) -> str:
    if is_url(str(path)):
        return str(path)
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def _brief(text: str) -> str:
    """On one line, and with no character that a terminal would obey."""
    text = text if len(text) <= 240 else f"{text[:160]} … {text[-70:]}"
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
