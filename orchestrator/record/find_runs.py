"""This module finds the runs in a folder."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from orchestrator.common.storage import check_bucket, is_url, storage_errors
from orchestrator.config.saved import RUN_MARKER, SAVED_CONFIG
from orchestrator.record.driver_file import DRIVER_FILE
from orchestrator.record.logs import EVENTS
from strategies import UserError

MAX_RUNS, MAX_DEPTH = 1000, 2
RUN_FILES = {RUN_MARKER, SAVED_CONFIG, EVENTS}
"""A folder with two of these is a run, so one that has lost a file is listed as damaged."""


def find_runs(folder: Path, *, even_starting: bool = False) -> list[Path]:
    """Returns the runs in the folder's subfolders and in theirs, which is where a sweep is."""
    found = []
    with storage_errors(folder):
        check_bucket(str(folder))
        for run in _runs_below(folder, even_starting):
            found.append(run)
            if len(found) > MAX_RUNS:
                raise UserError(
                    f"{folder} has over {MAX_RUNS:,} runs, which is too many to show. Set "
                    "run.dir to a folder with fewer."
                )
    return sorted(found, key=_with_numbers_in_order)


def _runs_below(folder: Any, even_starting: bool) -> Iterator[Path]:
    is_remote = is_url(str(folder))
    root = folder.path if is_remote else folder
    for path, folders, files in (
        folder.fs.walk(root) if is_remote else os.walk(root, followlinks=True)
    ):
        parts = Path(path).relative_to(root).parts
        is_starting = even_starting and DRIVER_FILE in files
        is_run = bool(parts) and (is_starting or len(RUN_FILES.intersection(files)) > 1)
        is_last = is_run or len(parts) == MAX_DEPTH
        folders[:] = [] if is_last else [name for name in folders if not name.startswith(".")]
        if is_run:
            yield folder.joinpath(*parts)


def _with_numbers_in_order(run: Path) -> list[str]:
    """Returns a sort key under which run 2 comes before run 10."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", str(run))]
