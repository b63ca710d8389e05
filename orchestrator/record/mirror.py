"""A run folder in an object store: the driver works in a local one, and copies that over."""

import json
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from orchestrator.config.places import check_bucket, place, reaching
from orchestrator.config.resume import RUN_MARKER, SAVED_CONFIG
from orchestrator.record.result import RunFailed
from strategies import UserError

RECORDS = (SAVED_CONFIG, "plan.json", "metrics.jsonl", "events.jsonl", RUN_MARKER)
"""In the order in which they are sent: the marker makes it a run."""
GROWING = ("tensorboard", "logs", "profiles")
"""The files in these folders may grow while they are sent."""
LEASE = ".lease"
BEAT_SECONDS, BEATS_OF_PATIENCE = 2, 4


class Mirror:
    def __init__(self, url: str, local: Path) -> None:
        self.home: Any = place(url)
        self._local = local
        self._sent: dict[Path, tuple[int, int]] = {}
        self._driver, self._is_ousted = uuid.uuid4().hex, False

    def fetch_records(self) -> None:
        with reaching(self.home):
            check_bucket(str(self.home))
            for name in RECORDS:
                (self._local / name).unlink(missing_ok=True)
                with suppress(FileNotFoundError):
                    (self._local / name).write_bytes((self.home / name).read_bytes())

    def fetch(self, folder: str) -> None:
        with reaching(self.home):
            for name in self.home.fs.find((self.home / folder).path):
                file = self._local / name.removeprefix(self.home.path).lstrip("/")
                file.parent.mkdir(parents=True, exist_ok=True)
                self.home.fs.get_file(name, str(file))
                self._sent[file] = _state_of(file)

    def send(self, *names: str) -> None:
        """These files and folders, as far as they have changed."""
        if self._is_ousted:
            raise RunFailed(f"Another driver has taken {self.home} over.")
        for path in (self._local / name for name in names):
            for file in (file for file in (path, *sorted(path.rglob("*"))) if file.is_file()):
                if self._sent.get(file) != (state := _state_of(file)):
                    target = self.home / file.relative_to(self._local).as_posix()
                    if file.parent == self._local or file.parent.name in GROWING:
                        target.write_bytes(file.read_bytes())  # it may grow meanwhile
                    else:
                        self.home.fs.put_file(str(file), target.path)
                    self._sent[file] = state

    @contextmanager
    def leased(self) -> Iterator[None]:
        """A store has no locks. So the driver keeps changing a file, and a dead one stops."""
        lease, here = self.home / LEASE, f"{socket.gethostname()} {self._local}"
        with reaching(self.home):
            # A lease from this very folder is a dead driver's, as we hold the folder's lock.
            if (seen := self._lease()) and seen["place"] != here:
                time.sleep(BEAT_SECONDS * BEATS_OF_PATIENCE)
                if self._lease() not in (seen, None):
                    raise UserError(
                        f"The run in {self.home} is still going, under a driver on "
                        f"{seen['place'].split()[0]}. Stop that one, or choose another run.dir."
                    )
            self._renew(here)
        done = threading.Event()
        threading.Thread(target=self._beat, args=(here, done), daemon=True).start()
        try:
            yield
        finally:
            done.set()
            with suppress(Exception):
                if not self._is_ousted:
                    lease.unlink()

    def _beat(self, here: str, done: threading.Event) -> None:
        while not done.wait(BEAT_SECONDS) and not self._is_ousted:
            with suppress(Exception):  # an outage
                self._is_ousted = bool((seen := self._lease()) and seen["driver"] != self._driver)
                if not self._is_ousted and not done.is_set():
                    self._renew(here)

    def _renew(self, here: str) -> None:
        fields = {"driver": self._driver, "place": here, "time": time.time()}
        (self.home / LEASE).write_text(json.dumps(fields))

    def _lease(self) -> dict[str, Any] | None:
        with suppress(FileNotFoundError):
            return json.loads((self.home / LEASE).read_bytes())
        return None


def _state_of(file: Path) -> tuple[int, int]:
    return file.stat().st_size, file.stat().st_mtime_ns
