"""This module refuses a run that would overwrite other files or mix its own with them."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal

from fsspec.utils import glob_translate

from orchestrator.common.storage import as_path, storage_errors
from orchestrator.config.saved import (
    RUN_MARKER,
    SAVED_CONFIG,
    read_metadata,
    read_saved_config,
    remedy,
)
from orchestrator.config.schema import Config
from strategies import UserError

Kind = Literal["checkpoint", "model", "run"]
MANIFEST = "checkpoint.json"
RESULT_FOLDERS = ("model", "adapter", "inputs", "tokens")
RUN_FOLDERS = (*RESULT_FOLDERS, "checkpoints", "logs", "profiles", "tensorboard", "wandb")
RESERVED_NAMES = (SAVED_CONFIG, "plan.json", "metrics.jsonl", "events.jsonl", "report.html")
RESERVED_FOLDERS = ("checkpoints", "model", "adapter")
COMPARISON_MARK = '<meta name="generator" content="orchestrator comparison">'


def is_comparison(path: Path) -> bool:
    """Returns whether this is a page that `report` wrote for a folder of runs."""
    with suppress(OSError), path.open("rb") as file:
        return COMPARISON_MARK.encode() in file.read(256)
    return False


def check_nothing_is_overwritten(run_dir: Path) -> None:
    """Raises if a folder without a run.json has a file that a run would write."""
    with storage_errors(run_dir):
        taken = [name for name in (*RESERVED_NAMES, *RESERVED_FOLDERS) if _is_used(run_dir / name)]
    if {"events.jsonl", "checkpoints"} <= set(taken) or {"events.jsonl", "plan.json"} <= set(taken):
        raise UserError(
            f"{run_dir} has the files of a run, but its {RUN_MARKER} is missing. Restore that "
            f"file from a copy. {remedy(run_dir)}"
        )
    if taken:
        raise UserError(
            f"{run_dir} is not a run, and its {taken[0]} would be overwritten. "
            "Choose another run.dir."
        )


def _is_used(path: Path) -> bool:
    if not path.is_dir():
        return path.exists() and not is_comparison(path)
    # A LoRA run that was killed before it began may have left the copies of `checkpoint.load`.
    return not all(re.fullmatch(r"loaded-\d", file.name) for file in path.glob("[!.]*"))


def check_new_run_dir(run_dir: str) -> None:
    """Raises if `run_dir`, which is not a run, is part of a checkpoint, a model or a run."""
    path = as_path(run_dir)
    with storage_errors(run_dir):
        owners = dict(_owners(path))
        if not owners:
            with suppress(FileNotFoundError, PermissionError):
                if any(path.glob(f"step-*/{MANIFEST}")):
                    raise UserError(
                        f"run.dir={run_dir} holds checkpoints, but it is not a run. Give the "
                        f"folder that has {RUN_MARKER}. To start a new run from these weights, "
                        f"set checkpoint.load={run_dir} and another run.dir."
                    )
            return
    remedies = {
        "run": "To use that run, set run.dir={}.",
        "checkpoint": "To start from that checkpoint's weights, set checkpoint.load={}.",
        "model": "To train that model, set model.path={}.",
    }
    advice = " ".join(text.format(owners[k]) for k, text in remedies.items() if k in owners)
    kind, owner = next(iter(owners.items()))
    raise UserError(
        f"run.dir={run_dir} {_describe(path, kind, owner)}. Choose another run.dir. {advice}"
    )


def check_new_checkpoint_dir(config: Config, run_dir: Path) -> None:
    """Raises if a new run's `checkpoint.dir` would mix its checkpoints with other files."""
    if not config.checkpoint.dir:
        return
    path, problem = as_path(config.checkpoint.dir), None
    if _is_inside(path, run_dir):
        if name := next((n for n in RESULT_FOLDERS if _is_inside(path, run_dir / n)), None):
            problem = f"is inside {run_dir / name}, which the run uses for other files"
    elif source := next((s for s in _data_paths(config) if _would_be_read(path, s)), None):
        problem = f"is inside the data, {source}, so its checkpoints would be read as data"
    else:
        with storage_errors(path):
            problem = next((_describe(path, *owner) for owner in _owners(path)), None)
    if problem:
        raise UserError(f"checkpoint.dir={path} {problem}. Choose another checkpoint.dir.")


def check_copy_saves_elsewhere(saved: Config, config: Config, run_dir: Path, run_id: str) -> None:
    """Raises if `run_dir` is a copy of a run, and would replace the original's checkpoints."""
    original = Path(saved.run.dir or "")
    try:
        is_copy = not original.samefile(str(run_dir)) and read_metadata(original)["id"] == run_id
        shared = is_copy and read_saved_config(original).checkpoint.dir
    except (OSError, UserError):  # The run was moved, or one of the two is in S3.
        return
    if shared and shared == config.checkpoint.dir:
        raise UserError(
            f"{run_dir} is a copy of the run in {original}, and would replace its checkpoints in "
            f"{shared}. Copy those too and set checkpoint.dir, or remove the original run."
        )


def _owners(path: Path) -> Iterator[tuple[str, Path]]:
    """Yields each checkpoint, model and run that `path` is part of, the nearest first.

    A user's own subfolder of a model or of a run belongs to neither.
    """
    for folder in (path, *path.parents):
        kind = _kind_of(folder)
        is_written = kind == "run" and any(_is_inside(path, folder / n) for n in RUN_FOLDERS)
        if kind and (folder == path or kind == "checkpoint" or is_written):
            yield kind, folder


def _kind_of(folder: Path) -> Kind | None:
    with suppress(PermissionError):  # The credentials for S3 may cover only one prefix.
        if (folder / MANIFEST).is_file() and (folder / ".metadata").is_file():
            return "checkpoint"
        if (folder / RUN_MARKER).is_file() and (folder / SAVED_CONFIG).is_file():
            return "run"
        has_config = any((folder / n).is_file() for n in ("config.json", "adapter_config.json"))
        if has_config and any(folder.glob("*.safetensors")):
            return "model"
    return None


def _describe(path: Path, kind: str, owner: Path) -> str:
    return f"is the folder of a {kind}" if path == owner else f"is inside the {kind} {owner}"


def _data_paths(config: Config) -> Iterator[str]:
    for paths in (config.data.path, config.data.eval_path):
        yield from (paths,) if isinstance(paths, str) else paths or ()


def _would_be_read(checkpoint_dir: Path, source: str) -> bool:
    manifest = f"{checkpoint_dir}/step-00000001/{MANIFEST}"
    with suppress(ValueError):  # The path is not a valid pattern.
        if re.match(glob_translate(source), manifest):
            return True
    return _is_inside(checkpoint_dir, source)


def _is_inside(path: Path, folder: Path | str) -> bool:
    """Compares the two as text, because either may be a URL."""
    return f"{path}/".startswith(f"{str(folder).rstrip('/')}/")
