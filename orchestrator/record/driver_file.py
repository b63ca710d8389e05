"""This module defines the files through which other shells talk to a run's driver.

The driver keeps `.driver` in the run folder up to date, and removes it when it ends. A request is
an empty file beside it. Its name has the id of the driver that it is meant for, so it cannot affect
a later one. The driver's answer appears in `.driver`.
"""

import json
import os
import uuid
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Literal, NamedTuple, Self, get_args

from orchestrator.common.storage import is_url, read_whole
from orchestrator.record.logs import NUMBER, has_fields
from strategies import UserError

DRIVER_FILE, REQUEST_PREFIX = ".driver", ".request-"
VERSION = 1
BLOCK_BYTES = 4096
Kind = Literal["stop", "save"]
Answer = int | str | None
"""This is the step that was saved, the reason why none was, or None while the work goes on."""


@dataclass(frozen=True)
class DriverFile:
    id: str
    host: str
    pid: int
    started_at: float
    time: float  # The driver wrote the file at this Unix time.
    is_job: bool = False  # If true, the driver is a Ray job, and may be restarted after it dies.
    waiting: str = ""  # This says what the run waits for, if anything.
    answers: dict[str, Answer] = field(default_factory=dict)  # Each request that was seen has one.

    def write(self, folder: Path) -> None:
        """Overwrites a local file in place, which still works when the disk is full."""
        text = json.dumps({"version": VERSION, **asdict(self)}).encode()
        if is_url(str(folder)):
            (folder / DRIVER_FILE).write_bytes(text)
            return
        descriptor = os.open(folder / DRIVER_FILE, os.O_WRONLY | os.O_CREAT, 0o666)
        try:
            os.write(descriptor, text.ljust(max(BLOCK_BYTES, os.fstat(descriptor).st_size)))
        finally:
            os.close(descriptor)

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        """Returns None if there is no file, or if it is half written or damaged."""
        try:
            found = json.loads(read_whole(folder / DRIVER_FILE))
        except (FileNotFoundError, NotADirectoryError, ValueError):
            return None
        if has_fields(found, {"version": int}) and found["version"] > VERSION:
            raise UserError(f"A later release runs in {folder}. Upgrade orchestrator.")
        types = {"id": str, "host": str, "pid": int, "started_at": NUMBER, "time": NUMBER}
        if not has_fields(found, types | {"is_job": bool, "waiting": str, "answers": dict}):
            return None
        return cls(**{each.name: found[each.name] for each in fields(cls)})


class Request(NamedTuple):
    kind: str
    driver: str
    id: str

    @classmethod
    def new(cls, kind: Kind, driver: DriverFile) -> Self:
        return cls(kind, driver.id, uuid.uuid4().hex[:12])

    @property
    def file_name(self) -> str:
        return REQUEST_PREFIX + "-".join(self)


def list_requests(folder: Path) -> list[Request]:
    names = (path.name for path in folder.iterdir() if path.name.startswith(REQUEST_PREFIX))
    parts = (name.removeprefix(REQUEST_PREFIX).split("-") for name in names)
    return [Request(*each) for each in parts if len(each) == 3 and each[0] in get_args(Kind)]
