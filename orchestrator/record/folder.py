"""This module manages the run folder: its lock, config, metadata, logs and plan."""

import json
import shutil
import tempfile
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any

from orchestrator.common.lock import FolderLock
from orchestrator.common.scratch import scratch_folder
from orchestrator.common.storage import as_path, check_bucket, is_url, scratch_dir, storage_errors
from orchestrator.config import saved
from orchestrator.config.ray_job import persistent_folder
from orchestrator.config.saved import RUN_MARKER, SAVED_CONFIG
from orchestrator.config.schema import Config
from orchestrator.config.values import Values, with_overrides
from orchestrator.record.claim import Claims, TakenOver
from orchestrator.record.location import check_new_run_dir, check_nothing_is_overwritten
from orchestrator.record.logs import EVENTS, METRICS, SAMPLES, Line, append_line, read_lines
from orchestrator.record.publish import has_text, publish, write_atomically
from orchestrator.record.remote import RECORDS, RemoteRunDir
from orchestrator.record.result import RunFailed
from strategies import UserError

REPORT, INPUTS = "report.html", "inputs"
EXPORT_RECORD = "export.json"  # This file in model/ and adapter/ says which step they hold.
FROM_WORKERS = ("logs", "profiles")
UPLOADED_FOLDERS = (INPUTS, "tensorboard", "model", "adapter", *FROM_WORKERS)
_OPENED: ContextVar[list[Path]] = ContextVar("opened")


class RunFolder:
    """This is a run's folder. The ranks write checkpoint shards, and the driver writes the rest."""

    def __init__(self, path: Path, remote: RemoteRunDir | None = None) -> None:
        self.path, self.remote = path, remote
        self.uri: Path = remote.uri if remote else path
        """The location that the user named. If it is in an object store, `path` is a local copy."""
        self.path_overrides: Values = {}
        """Maps config keys to the user's original paths, for inputs that the run has copied."""
        self.saved_config: Config | None = None
        self.metadata: dict[str, Any] = {"version": saved.VERSION, "id": uuid.uuid4().hex[:12]}
        """The content of run.json."""
        self.unless_begun = ExitStack()
        """Its callbacks remove what this command has made, if it ends before the run begins."""
        self.fence: Callable[[], None] = lambda: None
        """Each write first calls this, which raises `TakenOver` if a later driver has the run."""
        self._claims = Claims()
        self._was_restored = False
        self._unwritten: deque[Callable[[], None]] = deque()
        self._writing = threading.RLock()
        if (path / RUN_MARKER).exists():
            with storage_errors(self.uri):
                self.metadata = saved.read_metadata(self.uri)
                self.saved_config = saved.read_saved_config(self.uri)
        else:
            check_nothing_is_overwritten(self.uri)

    @classmethod
    @contextmanager
    def open(cls, run_dir: str | None) -> Iterator["RunFolder"]:
        """Opens the folder and holds its lock. A new folder that stays empty is removed again."""
        url = run_dir if run_dir and is_url(run_dir) else None
        if url:
            path = scratch_dir(url)
        else:
            path = (persistent_folder() / (run_dir or f"runs/{new_name()}")).resolve()
        _OPENED.get([]).append(as_path(url) if url else path)
        with _file_errors(), ExitStack() as stack:
            with storage_errors(url):
                check_bucket(url or "")
            if not cls.is_run(url or str(path)):
                check_new_run_dir(url or str(path))
            remote, claims = RemoteRunDir(url, path) if url else None, Claims()
            stack.enter_context(claims.holding(path, "run.dir", shown_as=url))
            if remote:
                stack.enter_context(claims.holding(remote.uri, "run.dir"))
                remote.fetch_records()
                for name in UPLOADED_FOLDERS:  # This private copy may be left from an earlier run.
                    shutil.rmtree(path / name, ignore_errors=True)
            (folder := cls(path, remote))._claims = claims
            try:
                yield folder
            finally:
                if not folder.saved_config:
                    folder.unless_begun.close()

    @contextmanager
    def holding(self, checkpoint_dir: str | None) -> Iterator[None]:
        """Locks the folder for checkpoints too, because another run may have been given it."""
        if self.remote and not checkpoint_dir:
            yield
            return
        path = as_path(checkpoint_dir) if checkpoint_dir else self.path / "checkpoints"
        with self._claims.holding(path, "checkpoint.dir"):
            try:
                yield
            finally:
                if not self.saved_config:  # This comes first, so that the folder can be removed.
                    self.unless_begun.close()

    @staticmethod
    def is_run(path: str | None) -> bool:
        with storage_errors(path):
            return bool(path and (as_path(path) / RUN_MARKER).is_file())

    @classmethod
    @contextmanager
    def existing(cls, path: str | None) -> Iterator["RunFolder"]:
        """Opens an existing run without taking its lock."""
        if not path:
            raise UserError("Name the run with run.dir=FOLDER.")
        with _file_errors():
            if not cls.is_run(path):
                check_new_run_dir(path)  # This names the run, if the path is inside one.
                raise UserError(f"{path} is not a run: it has no {RUN_MARKER}. Check run.dir.")
            if not is_url(path):
                yield cls(Path(path))
                return
            with tempfile.TemporaryDirectory() as local, storage_errors(path):
                (remote := RemoteRunDir(path, Path(local))).fetch_records()
                yield cls(Path(local), remote)

    def upload(self, *names: str) -> None:
        """Uploads these files and folders (by default, records and logs) if the run is remote."""
        if self.remote:
            self.reclaim()
            self.remote.upload(*names or (INPUTS, *RECORDS, "tensorboard", REPORT, *FROM_WORKERS))

    @property
    def saved_metadata(self) -> dict[str, Any] | None:
        """Returns the content of run.json if the folder is already a run, and otherwise None."""
        return self.metadata if self.saved_config else None

    @property
    def run_id(self) -> str:
        return str(self.metadata["id"])

    def check_fingerprint(self, tokens: str) -> None:
        """Raises an error if `tokens`, the data's fingerprint, differs from the saved one."""
        if self.metadata.setdefault("tokens", tokens) != tokens:
            raise UserError(
                f"The data or the tokenizer has changed since the run in {self.uri} began "
                f"(the fingerprint was {self.metadata['tokens']}, and is now {tokens}). "
                "Put the earlier files back, or start a new run in another run.dir."
            )

    def begin(self, config: Config) -> None:
        """Saves the config and run.json, which makes the folder a run that can be resumed.

        An unchanged file is not written again, so a driver can adopt a run whose disk is full.
        """
        config = with_overrides(config, self.path_overrides)
        for name, make_text in self._defining_files(config).items():
            if not has_text(self.path / name, text := make_text()):
                self.replace(name, text)
        self.saved_config = config

    def _defining_files(self, config: Config) -> dict[str, Callable[[], str]]:
        """Maps each file that makes the folder a run to a function that returns its text."""
        return {
            SAVED_CONFIG: partial(saved.config_text, config),
            RUN_MARKER: partial(saved.metadata_text, self.metadata),
        }

    def reclaim(self) -> None:
        """Makes the driver's folder again if it was moved or removed. See `Claims.renew`."""
        with self._writing:
            self.fence()
            self._claims.renew(self.run_id)
            if self._claims and self.saved_config:
                for name, make_text in self._defining_files(self.saved_config).items():
                    if not (self.path / name).exists():
                        write_atomically(self.path / name, make_text())
                        self._was_restored = True

    def check_not_taken_over(self) -> None:
        """Raises `TakenOver` if another driver has this run. The next save reports other errors."""
        try:
            self.reclaim()
        except TakenOver:
            raise
        except (OSError, RunFailed):
            pass

    def restore_if_missing(self) -> bool:
        """Calls `reclaim`, and returns whether the folder was made again since the last call."""
        self.reclaim()
        was_restored, self._was_restored = self._was_restored, False
        return was_restored

    def write_plan(self, plan: dict[str, Any]) -> None:
        self._write(partial(self.replace, "plan.json", json.dumps(plan, indent=2)))

    def event(self, step: int, kind: str, **fields: Any) -> None:
        self._append(EVENTS, {"time": time.time(), "step": step, "kind": kind, **fields})

    def metrics(self, line: dict[str, Any]) -> None:
        self._append(METRICS, line)

    def samples(self, step: int, samples: list[Line]) -> None:
        self._append(SAMPLES, {"step": step, "samples": samples})

    def _append(self, name: str, line: dict[str, Any]) -> None:
        """Appends a line to a log. JSON has no NaN, so a non-finite number is written as null."""
        plain = json.loads(json.dumps(line), parse_constant=lambda _: None)
        self._write(partial(append_line, self.path / name, plain))

    def _write(self, record: Callable[[], None]) -> None:
        """Runs a write. While the disk is full, writes wait in memory and keep their order."""
        self._unwritten.append(record)
        with suppress(OSError, RunFailed):  # The next checkpoint reports the error.
            self.flush()

    def flush(self) -> None:
        with self._writing:
            self.reclaim()
            while self._unwritten:
                self._unwritten[0]()
                self._unwritten.popleft()

    def loss_at(self, step: int) -> float | None:
        lines = self.lines(METRICS, f'{{"step": {step},')
        loss = lines[-1].get("loss") if lines else None
        return loss if isinstance(loss, int | float) else None

    def last_checkpoint(self) -> str | None:
        """Returns the path of the last checkpoint in the event log, even if it no longer exists."""
        lines = self.lines(EVENTS, '"kind": "checkpoint"')
        return str(lines[-1].get("path", "a checkpoint")) if lines else None

    def last_epoch(self) -> int:
        """Returns the highest epoch that a driver has logged, or 0."""
        epochs = (line.get("epoch") for line in self.lines(EVENTS, '"epoch": '))
        return max((epoch for epoch in epochs if isinstance(epoch, int)), default=0)

    def lines(self, name: str, containing: str = "") -> list[Line]:
        """Returns the intact lines of a log that contain the given text."""
        return read_lines(self.path / name, containing)

    @contextmanager
    def replacing(self, name: str) -> Iterator[Path]:
        """Yields an empty folder, and moves its files into the folder `name` if no error occurs."""
        self.reclaim()
        folder = self.path / name
        # The folder may be a link to another disk, which a rename cannot reach.
        with scratch_folder(folder if folder.is_symlink() else self.path, "draft") as staging_dir:
            yield staging_dir
            if not folder.exists():
                self.unless_begun.callback(_remove_with_parent, folder, self.path)
            with FolderLock(self.path, "-results", wait=True):  # `export` may run at the same time.
                publish(staging_dir, folder)

    def replace(self, name: str, text: str) -> None:
        """Writes a text file atomically."""
        with self._writing:
            self.reclaim()
            write_atomically(self.path / name, text)


@contextmanager
def opened_runs() -> Iterator[list[Path]]:
    """Yields a list that gets each folder that the block opens. A failed run returns no folder."""
    token = _OPENED.set([])
    try:
        yield _OPENED.get()
    finally:
        _OPENED.reset(token)


def new_name() -> str:
    return f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{uuid.uuid4().hex[:4]}"


def _remove_with_parent(folder: Path, run_dir: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    if folder.parent != run_dir:
        with suppress(OSError):
            folder.parent.rmdir()


@contextmanager
def _file_errors() -> Iterator[None]:
    """Turns an error about a named file, such as a missing permission, into a `UserError`."""
    try:
        yield
    except OSError as error:
        if not error.filename:
            raise
        problem = f"Cannot use {error.filename}: {error.strerror}"
        raise UserError(f"{problem}. Check that file, its permissions and its disk.") from None
