"""This module compares runs in one table and one chart, on the terminal and in an HTML page."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from math import inf
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

from orchestrator.common.storage import is_url, storage_errors
from orchestrator.config.values import Values, show
from orchestrator.record.charts import Chart
from orchestrator.record.display import Display, printable, short_names, table_lines
from orchestrator.record.folder import REPORT
from orchestrator.record.location import COMPARISON_MARK, is_comparison
from orchestrator.record.pages import render
from orchestrator.record.publish import write_atomically
from orchestrator.record.run_summary import HEADINGS, RunSummary, summarise

COLOURS = 8  # This many of the best runs get a colour. The others are grey.
CEILING_FACTOR = 1.5  # The chart ends at this multiple of the highest loss that a run began with.
TERMINAL_KEYS, TERMINAL_CELL_WIDTH = 5, 32
IGNORED_KEYS = re.compile(r"run\.dir|checkpoint\.dir|data\.cache_dir|submit\..*")
KEYS_OF_THE_LOSS = re.compile(
    r"model\.(path|tokenizer|chat_template|new_tokens)|train\.loss"
    r"|data\.(path|eval_path|eval_fraction|max_rows|columns|text_field|seq_len)"
)
"""Runs that differ in one of these keys may measure their losses on different tokens."""


@dataclass(frozen=True)
class Comparison:
    folder: Path  # The page goes here, and the runs are named relative to it.
    runs: list[RunSummary]

    @classmethod
    def of(cls, folder: Path, runs: Sequence[Path]) -> Self:
        return cls(folder, [summarise(run) for run in runs])

    def name(self, run: RunSummary) -> str:
        return str(run.uri).removeprefix(f"{str(self.folder).rstrip('/')}/")

    def link(self, run: RunSummary) -> str | None:
        """Returns the relative URL of the run's own report, if that is below the page."""
        is_below = run.has_report and str(self.folder / self.name(run)) == str(run.uri)
        return f"./{quote(os.fsencode(self.name(run)))}/{REPORT}" if is_below else None

    @cached_property
    def differences(self) -> dict[str, list[str]]:
        """Maps each key that differs to the text of each run's value, the most varied first."""
        configs = [_flat(run.values) for run in self.runs]
        found = {}
        for key in dict.fromkeys(key for values in configs for key in values):
            texts = [_text(values.get(key)) if values else "" for values in configs]
            if len(distinct := set(texts) - {""}) > 1 and not IGNORED_KEYS.fullmatch(key):
                paths = short_names([text for text in distinct if text.startswith("/")])
                found[key] = [paths.get(text, text) for text in texts]
        return dict(sorted(found.items(), key=lambda item: -len(set(item[1]))))

    @cached_property
    def ranking(self) -> list[RunSummary]:
        """Returns the runs that have a curve, by their best held-out loss, then by their loss."""

        def rank(run: RunSummary) -> tuple[float, float]:
            best = inf if run.best_loss is None else run.best_loss
            return best, run.curve.means[-1] if run.curve else inf

        return sorted((run for run in self.runs if run.curve), key=rank)

    @cached_property
    def best(self) -> RunSummary | None:
        return next((run for run in self.ranking if run.best_loss is not None), None)

    @property
    def conclusion(self) -> list[str]:
        sentences = []
        if self.best:
            loss, step = self.best.figures["best held-out"], self.best.figures["at step"]
            name = self.name(self.best)
            sentences.append(f"Run {name} has the lowest held-out loss: {loss} at step {step}.")
        if keys := list(filter(KEYS_OF_THE_LOSS.fullmatch, self.differences)):
            differ = ", ".join(keys)
            sentences.append(f"The runs differ in {differ}, so their losses may not be comparable.")
        return sentences

    @property
    def headings(self) -> list[str]:
        return [name for name in HEADINGS if any(name in run.figures for run in self.runs)]

    def show(self, display: Display) -> None:
        keys, headings = list(self.differences), self.headings
        rows = [["run", *keys[:TERMINAL_KEYS], *headings, "status"]]
        for number, run in enumerate(self.runs):
            values = [_cut(self.differences[key][number]) for key in keys[:TERMINAL_KEYS]]
            figures = [run.figures.get(name, "-") for name in headings]
            rows.append([printable(self.name(run)), *values, *figures, printable(run.status)])
        notes = [f"Run {self.name(run)}: {run.problem}" for run in self.runs if run.problem]
        if others := keys[TERMINAL_KEYS:]:
            notes.append(f"The page also shows {', '.join(others)}.")
        lines = [*table_lines(rows), *map(printable, [*notes, *self.conclusion])]
        display.say("\n".join(lines), "Runs")

    def write(self) -> Path:
        """Writes the page as report.html, or with a number if another file has that name."""
        series = [run.curve for run in self.ranking if run.curve]
        # A run that diverges must not flatten the others.
        ceiling = CEILING_FACTOR * max((abs(one.means[0]) for one in series), default=0)
        page = render(
            "comparison.html.jinja",
            mark=COMPARISON_MARK,
            name=self.folder.absolute().name or str(self.folder),
            comparison=self,
            axes=Chart.over(series, 1, ceiling=ceiling),
            is_cut=any(one.means.max() > ceiling for one in series),
            colours={run.uri: f"c{n}" for n, run in enumerate(self.ranking[:COLOURS])},
        )
        with storage_errors(self.folder):
            paths = (self.folder / (f"report-{n}.html" if n > 1 else REPORT) for n in count(1))
            path = next(path for path in paths if not _exists(path) or is_comparison(path))
            if is_url(str(path)):
                path.write_bytes(page.encode())
            else:
                write_atomically(path, page)
        return path


def _exists(path: Path) -> bool:
    return path.exists() or path.is_symlink()


def _flat(values: Values) -> Values:
    """Gives each field of a mapping, such as `model.architecture`, a key of its own."""
    flat: Values = {}
    for key, value in values.items():
        if isinstance(value, dict) and not KEYS_OF_THE_LOSS.fullmatch(key):
            flat |= _flat({f"{key}.{name}": item for name, item in value.items()})
        elif value is not None:
            flat[key] = value
    return flat


def _text(value: Any) -> str:
    return show(value[0] if isinstance(value, list) and len(value) == 1 else value)


def _cut(text: str) -> str:
    text = printable(text)
    half = TERMINAL_CELL_WIDTH // 2
    return text if len(text) <= TERMINAL_CELL_WIDTH else f"{text[: half - 1]}…{text[-half:]}"
