"""This module finds the runs in a folder, and reduces each to what a comparison shows of it."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from orchestrator.common.lock import is_locked
from orchestrator.common.secrets import hide_secrets
from orchestrator.common.storage import check_bucket, is_url, storage_errors
from orchestrator.config.saved import RUN_MARKER, SAVED_CONFIG
from orchestrator.config.values import Values
from orchestrator.record.charts import Series
from orchestrator.record.folder import REPORT, RunFolder
from orchestrator.record.held_out import HeldOut, format_loss
from orchestrator.record.logs import EVENTS
from orchestrator.record.pages import format_number, shown_values
from orchestrator.record.timeline import Timeline
from strategies import UserError

MAX_RUNS, MAX_DEPTH = 1000, 2
POINTS_PER_RUN = 80
RUN_FILES = {RUN_MARKER, SAVED_CONFIG, EVENTS}
"""A folder with two of these is a run, so one that has lost a file is listed as damaged."""
HEADINGS = ("steps", "loss", "last held-out", "best held-out", "at step", "tokens/s")


@dataclass(frozen=True)
class RunSummary:
    uri: Path
    status: str
    problem: str = ""  # This says why the run has no figures.
    values: Values = field(default_factory=dict)
    figures: dict[str, str] = field(default_factory=dict)
    """This has the text under each of `HEADINGS` that applies to the run."""
    best_loss: float | None = None
    is_evaluated: bool = False
    curve: Series | None = None
    """This is the held-out loss if the run `is_evaluated`, and otherwise the training loss."""
    has_report: bool = False


def find_runs(folder: Path) -> list[Path]:
    """Returns the runs in the folder's subfolders and in theirs, which is where a sweep is."""
    found = []
    with storage_errors(folder):
        check_bucket(str(folder))
        for run in _runs_below(folder):
            found.append(run)
            if len(found) > MAX_RUNS:
                raise UserError(
                    f"{folder} has over {MAX_RUNS:,} runs, which is too many to compare. Set "
                    "run.dir to a folder with fewer."
                )
    return found


def _runs_below(folder: Any) -> Iterator[Path]:
    is_remote = is_url(str(folder))
    root = folder.path if is_remote else folder
    for path, folders, files in (
        folder.fs.walk(root) if is_remote else os.walk(root, followlinks=True)
    ):
        parts = Path(path).relative_to(root).parts
        is_run = bool(parts) and len(RUN_FILES.intersection(files)) > 1
        is_last = is_run or len(parts) == MAX_DEPTH
        folders[:] = [] if is_last else [name for name in folders if not name.startswith(".")]
        if is_run:
            yield folder.joinpath(*parts)


def summarise(uri: Path) -> RunSummary:
    """A run that cannot be read gets a summary too, so that it does not hide the others."""
    try:
        if not RunFolder.is_run(str(uri)):
            if (uri / EVENTS).exists():
                return RunSummary(uri, "damaged", f"Its {RUN_MARKER} is missing.")
            return RunSummary(uri, "not started", "It ended before its first plan.")
        with RunFolder.existing(str(uri)) as folder:
            return _summary_of(folder)
    except UserError as error:
        return RunSummary(uri, "damaged", hide_secrets(str(error)))


def _summary_of(folder: RunFolder) -> RunSummary:
    assert folder.saved_config
    timeline = Timeline.of(folder, has_driver=is_locked(folder.uri))
    held_out, curve = HeldOut.of(folder, timeline), timeline.curve
    figures = {"steps": f"{timeline.step:,}"}
    if timeline.planned_steps not in (None, timeline.step):
        figures["steps"] += f" of {timeline.planned_steps:,}"
    if len(curve):
        figures["loss"] = format_loss(curve["loss"][-1])
        figures["tokens/s"] = format_number(np.median(curve["tokens_per_second"]))
    if last := held_out.last_step:
        figures["last held-out"] = format_loss(held_out.losses[last])
    if best := held_out.best_step:
        figures |= {"best held-out": format_loss(held_out.losses[best]), "at step": f"{best:,}"}
    return RunSummary(
        folder.uri,
        timeline.status,
        values=shown_values(folder.saved_config),
        figures=figures,
        best_loss=held_out.losses[best] if best else None,
        is_evaluated=bool(last),
        curve=Series.of_losses(held_out.losses, POINTS_PER_RUN)
        if last
        else Series.of(curve["step"], curve["loss"], POINTS_PER_RUN),
        has_report=(folder.uri / REPORT).is_file(),
    )
