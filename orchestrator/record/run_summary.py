"""This module reduces a run to what a comparison shows of it."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from orchestrator.common.lock import is_locked
from orchestrator.common.secrets import hide_secrets
from orchestrator.config.saved import RUN_MARKER
from orchestrator.config.values import Values
from orchestrator.record.charts import Series
from orchestrator.record.folder import REPORT, RunFolder
from orchestrator.record.held_out import HeldOut, format_loss
from orchestrator.record.logs import EVENTS
from orchestrator.record.pages import format_number, shown_values
from orchestrator.record.timeline import Timeline
from strategies import UserError

POINTS_PER_RUN = 80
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
