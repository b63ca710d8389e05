"""The `status` command reads the state of a run, or of each run in a folder."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from os import PathLike
from pathlib import Path

from orchestrator.common.storage import as_path, check_bucket, storage_errors
from orchestrator.config.paths import absolute
from orchestrator.config.saved import RUN_MARKER
from orchestrator.config.schema import Config
from orchestrator.record.find_runs import find_runs
from orchestrator.record.status import Status, read_status
from strategies import UserError

Run = Config | str | PathLike[str] | None
"""A run is named by its folder, or by a config that has `run.dir`."""
DEFAULT_FOLDER = "runs"


def status(run: Run) -> Status | list[Status]:
    """Returns a list if `run` is a folder of runs. Without a run, that folder is runs/."""
    named = folder_of(run)
    folder = named or as_path(absolute("run.dir", DEFAULT_FOLDER))
    with read_errors(folder):
        if named and (found := read_status(folder)):
            return found
        statuses = []
        for path in find_runs(folder, even_starting=True):
            with suppress(PermissionError):  # Another user's run must not hide the others.
                statuses.append(read_status(path))
        if named and not statuses:
            raise not_a_run(folder)
    return [each for each in statuses if each]


def folder_of(run: Run) -> Path | None:
    name = run.run.dir if isinstance(run, Config) else run
    return as_path(absolute("run.dir", str(name))) if name else None


def not_a_run(folder: Path) -> UserError:
    check_bucket(str(folder))
    problem = f"it has no {RUN_MARKER}" if folder.exists() else "it does not exist"
    return UserError(f"{folder} is not a run: {problem}. Check run.dir.")


@contextmanager
def read_errors(folder: Path) -> Iterator[None]:
    """Turns a failure to use the folder into a `UserError`."""
    try:
        with storage_errors(folder):
            yield
    except OSError as error:
        problem = f"Cannot use {error.filename or folder}: {error.strerror}"
        raise UserError(f"{problem}. Check that file, its permissions and its disk.") from None
