"""The run folder: its lock, its config, its logs and its plan."""

import errno
import fcntl
import json
import math
import os
import shutil
import tempfile
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from orchestrator.config.job import lasting_folder
from orchestrator.config.places import is_url, place, reaching, scratch
from orchestrator.config.resume import RUN_MARKER, SAVED_CONFIG
from orchestrator.config.schema import Config
from orchestrator.config.values import Values, changed, from_yaml, to_yaml
from orchestrator.record.mirror import RECORDS, Mirror
from strategies import UserError

VERSION = 1
LOCK, REPORT, INPUTS = ".lock", "report.html", "inputs"
OUR_NAMES = (*RECORDS[:-1], "checkpoints", "model", "adapter")
FROM_WORKERS = ("logs", "profiles")
SENT_TOO = (INPUTS, "tensorboard", "model", "adapter", *FROM_WORKERS)


class RunFolder:
    """Only the driver writes here, apart from the ranks' drafts of checkpoints."""

    def __init__(self, path: Path, mirror: Mirror | None = None) -> None:
        self.path, self.mirror = path, mirror
        self.home: Path = mirror.home if mirror else path
        """Where the user looks. For a run in an object store, `path` is a local copy."""
        self.stand_ins: Values = {}
        """The paths that the user gave, by key, where the run's own copies stand in."""
        self.saved_config: Config | None = None
        self.facts: dict[str, Any] = {"version": VERSION, "id": uuid.uuid4().hex[:12]}
        """What run.json holds."""
        self._unwritten: deque[Callable[[], None]] = deque()
        self._writing = threading.Lock()
        if (path / RUN_MARKER).exists():
            self.facts = json.loads((path / RUN_MARKER).read_bytes())
            if (version := self.facts["version"]) != VERSION:
                raise UserError(
                    f"{self.home} has format {version}. Upgrade orchestrator to open it."
                )
            self.saved_config = from_yaml(path / SAVED_CONFIG)
        elif taken := [name for name in OUR_NAMES if _holds_something(self.home / name)]:
            raise UserError(
                f"{self.home} is not a run, and its {taken[0]} would be overwritten. "
                "Choose another run.dir."
            )

    @classmethod
    @contextmanager
    def open(cls, wanted: str | None) -> Iterator["RunFolder"]:
        """Holds the folder's lock, which the kernel frees however the driver ends.

        A folder that is made here is removed again if no run begins in it.
        """
        url = wanted if wanted and is_url(wanted) else None
        path = (
            scratch(url) if url else (lasting_folder() / (wanted or f"runs/{new_name()}")).resolve()
        )
        new = [folder for folder in (path, *path.parents) if not folder.exists()]
        try:
            path.mkdir(parents=True, exist_ok=True)
            lock = (path / LOCK).open("a")
        except OSError as error:
            raise UserError(f"Cannot write to {path}: {error.strerror}. Set run.dir.") from None
        folder: RunFolder | None = None
        with lock, ExitStack() as stack:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise UserError(
                    f"The run in {url or path} is still going, under another driver. "
                    "Stop that one first, or choose another run.dir."
                ) from None
            try:
                if mirror := Mirror(url, path) if url else None:
                    mirror.fetch_records()
                    stack.enter_context(mirror.leased())
                    for name in SENT_TOO:  # what is here may be of an earlier run at that URL
                        shutil.rmtree(path / name, ignore_errors=True)
                yield (folder := cls(path, mirror))
            finally:
                # A missing run.json does not show that no run began: the user may have moved it.
                has_begun = (folder and folder.saved_config) or (path / RUN_MARKER).exists()
                if new and not has_begun:
                    shutil.rmtree(path, ignore_errors=True)
                    with suppress(OSError):
                        for parent in new[1:]:
                            parent.rmdir()

    @staticmethod
    def is_one(path: str | None) -> bool:
        with reaching(path):
            return bool(path and (place(path) / RUN_MARKER).is_file())

    @classmethod
    @contextmanager
    def existing(cls, path: str | None) -> Iterator["RunFolder"]:
        """Without its lock."""
        if not path:
            raise UserError("Name the run with run.dir=FOLDER.")
        if not cls.is_one(path):
            raise UserError(f"{path} is not a run: it has no {RUN_MARKER}. Check run.dir.")
        if not is_url(path):
            yield cls(Path(path))
            return
        with tempfile.TemporaryDirectory() as local, reaching(path):
            (mirror := Mirror(path, Path(local))).fetch_records()
            yield cls(Path(local), mirror)

    def send(self, *names: str) -> None:
        """To the object store, if the run lives in one. With no names, all that a run writes."""
        if self.mirror:
            self.mirror.send(*names or (INPUTS, *RECORDS, "tensorboard", REPORT, *FROM_WORKERS))

    @property
    def begun(self) -> dict[str, Any] | None:
        """The facts, if the folder is a run already."""
        return self.facts if self.saved_config else None

    @property
    def run_id(self) -> str:
        return str(self.facts["id"])

    def hold_to(self, tokens: str) -> None:
        """Refuses to go on with other tokens than those that the run began with."""
        if self.facts.setdefault("tokens", tokens) != tokens:
            raise UserError(
                f"The data or the tokenizer has changed since the run in {self.home} began "
                f"(its tokens were {self.facts['tokens']}, and now are {tokens}). "
                "Put the earlier files back, or start a new run in another run.dir."
            )

    def begin(self, config: Config) -> None:
        """From here on the folder is a run, which can be resumed."""
        config = changed(config, self.stand_ins)
        self._write_identity(config)
        self.saved_config = config

    def restore_if_missing(self) -> bool:
        """Makes the folder a run again if it was moved or removed, and returns whether it was."""
        if not self.saved_config or (self.path / RUN_MARKER).exists():
            return False
        self.path.mkdir(parents=True, exist_ok=True)
        self._write_identity(self.saved_config)
        return True

    def _write_identity(self, config: Config) -> None:
        self.replace(SAVED_CONFIG, to_yaml(config))
        self.replace(RUN_MARKER, json.dumps(self.facts, indent=2))

    def write_plan(self, plan: dict[str, Any]) -> None:
        self._write(partial(self.replace, "plan.json", json.dumps(plan, indent=2)))

    def event(self, step: int, kind: str, **fields: Any) -> None:
        line = {"time": time.time(), "step": step, "kind": kind, **fields}
        self._write(partial(self._append, "events.jsonl", line))

    def metrics(self, line: dict[str, Any]) -> None:
        """JSON has no NaN, so a number that is not finite is written as null."""
        plain = {key: value if math.isfinite(value) else None for key, value in line.items()}
        self._write(partial(self._append, "metrics.jsonl", plain))

    def _write(self, record: Callable[[], None]) -> None:
        """What a full disk refuses waits in memory, in order."""
        self._unwritten.append(record)
        with suppress(OSError):
            self.flush()

    def flush(self) -> None:
        with self._writing:
            while self._unwritten:
                self._unwritten[0]()
                self._unwritten.popleft()

    def loss_at(self, step: int) -> float | None:
        lines = self.lines("metrics.jsonl", f'{{"step": {step},')
        return lines[-1]["loss"] if lines else None

    def last_checkpoint(self) -> str | None:
        """Where the run last saved, whether or not that is still there."""
        lines = self.lines("events.jsonl", '"kind": "checkpoint"')
        return lines[-1]["path"] if lines else None

    def lines(self, name: str, marker: str = "") -> list[dict[str, Any]]:
        found = []
        with suppress(FileNotFoundError), (self.path / name).open() as file:
            for line in (line for line in file if marker in line):
                with suppress(ValueError):  # a full disk may have cut it short
                    found.append(json.loads(line))
        return found

    @contextmanager
    def replacing(self, name: str) -> Iterator[Path]:
        """An empty folder, whose files go to `name` if the block finishes. Other files stay."""
        draft, folder = self.path / ".draft", self.path / name
        with (self.path / f"{LOCK}-results").open("a") as lock, ExitStack() as stack:
            fcntl.flock(lock, fcntl.LOCK_EX)  # `export` may run beside the driver
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir()
            stack.callback(shutil.rmtree, draft, ignore_errors=True)
            yield draft
            if not folder.exists():
                folder.parent.mkdir(parents=True, exist_ok=True)
                draft.rename(folder)
            for file in [file for file in draft.rglob("*") if file.is_file()]:
                (target := folder / file.relative_to(draft)).parent.mkdir(exist_ok=True)
                file.replace(target)

    def replace(self, name: str, text: str) -> None:
        draft = self.path / f".{name}.{os.getpid()}.draft"
        draft.write_text(text.rstrip("\n") + "\n", encoding="utf-8")
        draft.replace(self.path / name)

    def _append(self, name: str, line: dict[str, Any]) -> None:
        with (self.path / name).open("ab+", buffering=0) as file:
            size = file.tell()
            torn = size and os.pread(file.fileno(), 1, size - 1) != b"\n"
            text = (b"\n" if torn else b"") + json.dumps(line).encode() + b"\n"
            if file.write(text) < len(text):
                file.truncate(size)
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def new_name() -> str:
    return f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{uuid.uuid4().hex[:4]}"


def _holds_something(path: Path) -> bool:
    return any(path.glob("[!.]*")) if path.is_dir() else path.exists()
