"""How a run ended."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal


@dataclass(frozen=True)
class Result:
    run_dir: Path
    step: int
    """The last step that is saved."""
    loss: float | None
    """Of that step."""
    status: Literal["done", "stopped"] = "done"
    signal: int | None = None
    """The signal that stopped the run, if one did."""


class RunFailed(Exception):
    """The request was sound, but the run could not go on. Its checkpoints are intact."""
