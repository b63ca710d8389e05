"""This module holds a run's folders for its driver, so that no second driver writes to them."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from orchestrator.common.lock import FolderLock, Locked
from orchestrator.common.storage import check_bucket, storage_errors
from orchestrator.config.saved import read_metadata
from orchestrator.record.result import RunFailed
from strategies import UserError

SUFFIXES = {"run.dir": "", "checkpoint.dir": "-checkpoints"}  # The two may be the same folder.


class TakenOver(RunFailed):
    """Another driver has this run now. This one must exit, and leave its files and actors alone."""

    def __init__(self, folder: object) -> None:
        super().__init__(
            f"Another driver has taken the run in {folder} over, so this one ends and leaves the "
            "workers to it."
        )


class Claims:
    """These are the locks that a driver holds. A command that only reads a run has none."""

    def __init__(self) -> None:
        self._locks: dict[FolderLock, str] = {}
        self._taken_over: Path | None = None

    def __bool__(self) -> bool:
        return bool(self._locks)

    @contextmanager
    def holding(self, folder: Path, key: str, shown_as: object = None) -> Iterator[None]:
        """Locks the folder that the config key `key` names, or raises a `UserError`."""
        lock = FolderLock(folder, SUFFIXES[key])
        with ExitStack() as stack:
            stack.callback(lock.release)
            try:
                with storage_errors(folder):
                    check_bucket(str(folder))
                    lock.acquire()
            except Locked as where:
                subject = "The run in" if key == "run.dir" else "A run that saves checkpoints to"
                raise UserError(
                    f"{subject} {shown_as or folder} is still going, under another driver{where}. "
                    f"Stop that one first, or choose another {key}."
                ) from None
            except OSError as error:
                raise UserError(f"Cannot write to {folder}: {error.strerror}. Set {key}.") from None
            self._locks[lock] = key
            stack.callback(self._locks.pop, lock)
            yield

    def renew(self, run_id: str) -> None:
        """Makes and locks again each folder that was moved or removed.

        Raises `RunFailed` if another run has taken its place, so that run's files are left alone.
        That error is `TakenOver` if the other driver has resumed this same run.
        """
        if self._taken_over:
            raise TakenOver(self._taken_over)
        for lock, key in list(self._locks.items()):
            try:
                if (
                    lock.acquire()
                    and key == "run.dir"
                    and _id_in(lock.folder) not in (None, run_id)
                ):
                    lock.release()
                    raise Locked
            except Locked:
                if key == "run.dir" and _id_in(lock.folder) == run_id:
                    self._taken_over = lock.folder
                    raise TakenOver(lock.folder) from None
                raise RunFailed(
                    f"Another driver has taken {lock.folder} over, so this one cannot save. If "
                    "you moved this run's folder, resume the run from its new place."
                ) from None


def _id_in(folder: Path) -> str | None:
    with suppress(UserError):
        return str(read_metadata(folder)["id"])
    return None
