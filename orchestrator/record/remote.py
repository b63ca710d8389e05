"""This module keeps a run folder in an object store. The driver uploads from a local copy."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from orchestrator.common.storage import as_path, read_whole, storage_errors
from orchestrator.config.saved import RUN_MARKER, SAVED_CONFIG
from orchestrator.record.publish import INDEX, superseded

RECORDS = (SAVED_CONFIG, "plan.json", "metrics.jsonl", "events.jsonl", "samples.jsonl", RUN_MARKER)
"""These are uploaded in order. run.json comes last, because it marks the folder as a run."""
GROWING = ("tensorboard", "logs", "profiles")
"""The files in these folders may grow while they are uploaded."""


class RemoteRunDir:
    def __init__(self, url: str, local: Path) -> None:
        self.uri: Any = as_path(url)
        self._local = local
        self._uploaded: dict[Path, tuple[int, int]] = {}

    def fetch_records(self) -> None:
        with storage_errors(self.uri):
            for name in RECORDS:
                (self._local / name).unlink(missing_ok=True)
                with suppress(FileNotFoundError):
                    (self._local / name).write_bytes(read_whole(self.uri / name))

    def fetch(self, folder: str) -> None:
        with storage_errors(self.uri):
            for name in self.uri.fs.find((self.uri / folder).path):
                file = self._local / name.removeprefix(self.uri.path).lstrip("/")
                file.parent.mkdir(parents=True, exist_ok=True)
                self.uri.fs.get_file(name, str(file))
                self._uploaded[file] = _size_and_mtime(file)

    def upload(self, *names: str) -> None:
        """Uploads these files and folders, skipping the files that have not changed."""
        for path in (self._local / name for name in names):
            files = [file for file in (path, *path.rglob("*")) if file.is_file()]
            changed = [file for file in files if self._uploaded.get(file) != _size_and_mtime(file)]
            if changed and path.name == "model":
                self._remove_superseded(path)
            for file in sorted(changed, key=lambda file: (file.name == INDEX, file)):
                state = _size_and_mtime(file)
                target = self.uri / file.relative_to(self._local).as_posix()
                if file.parent == self._local or file.parent.name in GROWING:
                    target.write_bytes(file.read_bytes())  # The file may be growing.
                else:
                    self.uri.fs.put_file(str(file), target.path)
                self._uploaded[file] = state

    def _remove_superseded(self, folder: Path) -> None:
        remote = self.uri / folder.name
        old = [name.removeprefix(f"{remote.path}/") for name in remote.fs.find(remote.path)]
        for name in superseded(old, {file.name for file in folder.iterdir()}):
            (remote / name).unlink()


def _size_and_mtime(file: Path) -> tuple[int, int]:
    return file.stat().st_size, file.stat().st_mtime_ns
