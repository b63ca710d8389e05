"""This module defines how a run ends: with a `Result`, or with a `RunFailed` error."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal


@dataclass(frozen=True)
class Result:
    run_dir: Path
    step: int
    """The last step that has a checkpoint."""
    loss: float | None
    """The training loss of that step."""
    status: Literal["done", "stopped"] = "done"
    signal: int | None = None
    """The signal that stopped the run, if one did."""
    best_step: int | None = None
    """The step with the lowest held-out loss, if the run has evaluated."""
    best_eval_loss: float | None = None
    exported_step: int | None = None
    """The step that model/ holds, if the run is done."""
    reason: Literal["patience"] | None = None
    """This says why a run is done before its last step."""

    @property
    def outcome(self) -> dict[str, Any]:
        """Returns the fields of the `finish` event, beside its step and its status."""
        names = "best_step", "best_eval_loss", "exported_step", "reason"
        return {name: value for name in names if (value := getattr(self, name)) is not None}


class RunFailed(Exception):
    """The settings were valid, but the run could not continue. Its checkpoints are intact."""
