"""This module makes hidden working folders, and removes those that a killed process has left."""

import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from orchestrator.common.lock import LEASE, LOCK, FolderLock, Locked


@contextmanager
def scratch_folder(parent: Path, purpose: str) -> Iterator[Path]:
    """Yields an empty folder under `parent`. It is removed at the end, unless it was renamed."""
    remove_abandoned(parent, purpose)
    with FolderLock(parent / f".{purpose}-{uuid.uuid4().hex[:12]}") as lock:
        (folder := lock.folder / "files").mkdir()
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def remove_abandoned(parent: Path, purpose: str) -> None:
    """Removes each scratch folder that has our name and lock file, if nobody holds that lock."""
    for folder in parent.glob(f".{purpose}-*"):
        is_ours = re.fullmatch(rf"\.{purpose}-[0-9a-f]{{8,}}", folder.name)
        with suppress(Locked, OSError):
            names = {file.name for file in folder.iterdir()} if is_ours else set()
            # A folder that has only its lock file may be about to be locked.
            if names & {LOCK, LEASE} and names - {LOCK, LEASE}:
                with FolderLock(folder):
                    shutil.rmtree(folder)
