"""Trains Hugging Face language models on a Ray cluster whose GPUs come and go.

    config = load_config(["+strategy=dp_pp_tp_zero1", "train.steps=20"])
    result = train(config)

Importing this package loads neither torch, Ray nor Hydra.
"""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

from orchestrator.config.schema import Config
from orchestrator.record.result import Result, RunFailed
from strategies import UserError

if TYPE_CHECKING:
    from orchestrator.commands.doctor.diagnosis import Diagnosis
    from orchestrator.control.autotune import Trial
    from orchestrator.planner.plan import Plan

__all__ = [
    "Config",
    "Result",
    "RunFailed",
    "UserError",
    "autotune",
    "doctor",
    "export",
    "load_config",
    "plan",
    "prepare",
    "report",
    "train",
]


def load_config(
    overrides: Sequence[str] = (),
    *,
    config_dir: str | PathLike[str] | None = None,
    config_name: str | None = None,
) -> Config:
    """The checked config that these command-line overrides give. Raises `UserError`.

    If `run.dir` names an earlier run, the overrides apply to that run's config.
    """
    from orchestrator.config.compose import compose_config

    return compose_config(overrides, config_dir, config_name)


def train(config: Config) -> Result:
    """Trains until the run is done or is asked to stop. Raises `UserError` or `RunFailed`."""
    from orchestrator.control.run import run

    return run(config)


def plan(config: Config) -> "Plan":
    """The layout that `train` would choose, with its estimates. Raises `UserError`."""
    from orchestrator.control import planning

    return planning.plan(config)


def autotune(config: Config, *, quiet: bool = False) -> list["Trial"]:
    """Times the planner's best layouts, and returns the fastest first. Raises as `train` does."""
    from orchestrator.control import autotune
    from orchestrator.record.display import Display

    return autotune.autotune(config, Display(quiet=quiet))


def doctor(config: Config, *, quiet: bool = False) -> "Diagnosis":
    """Checks the cluster's GPUs, links and storage. Raises `UserError` if it cannot attach."""
    from orchestrator.commands.doctor.command import diagnose

    return diagnose(config, quiet=quiet)


def prepare(config: Config, *, quiet: bool = False) -> Path:
    """Tokenises the data, unless that is done, and returns its cache. Raises `UserError`."""
    from orchestrator.control import offline
    from orchestrator.record.display import Display

    return offline.prepare(config, Display(quiet=quiet))


def export(config: Config, *, quiet: bool = False) -> Path:
    """Writes the run's model/ from its newest checkpoint, and returns it. Raises `UserError`."""
    from orchestrator.control import offline
    from orchestrator.record.display import Display

    return offline.export(config, Display(quiet=quiet))


def report(config: Config, *, quiet: bool = False) -> Path:
    """Writes the run's report.html, and returns it. Raises `UserError`."""
    from orchestrator.control import offline
    from orchestrator.record.display import Display

    return offline.report(config, Display(quiet=quiet))
