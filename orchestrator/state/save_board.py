"""Actors that save without a driver coordinate through files in the checkpoint directory.

They cannot rely on Ray, whose head may be lost, or on their process groups, whose ranks may be
dead. Each actor keeps one empty file whose name holds its status and a counter, so a single listing
shows what all actors are doing. An actor whose counter stands still has died.
"""

import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Literal, Self

from orchestrator.state.checkpoint_dir import LocalCheckpointDir, make_folder

Status = Literal["busy", "failed", "ready"]
"""An actor is `busy` until it has written its offer, which a rank does after it has left the loop.
It is then `ready`, or `failed` if it has left without its peers, which may still wait for it."""
BOARD = "board"  # With the epoch, this takes the place of an attempt in the folder's name.
BEAT_SECONDS, DEAD_SECONDS = 1.0, 10.0
POLL_SECONDS, REMOTE_POLL_SECONDS = 0.2, 1.0
LISTINGS_PER_SECOND = 200
"""All actors together list the board at most this often, which leaves the storage to the save."""


class BoardReader:
    """This class lists the living actors that have one first epoch, or with "*" all of them.

    An adoption does not change the first epoch, so actors that it reaches too late meet the others.
    """

    def __init__(self, checkpoint_dir: LocalCheckpointDir, epoch: int | Literal["*"]) -> None:
        self._dir, self._attempt = checkpoint_dir, f"{BOARD}{epoch}"
        self._last_beats: dict[str, tuple[int, float]] = {}
        self.has_deaths = False

    def statuses(self) -> dict[str, str]:
        """Maps each living actor's name to its status."""
        files = self._dir.retry.call(lambda: self._dir.staged_files(self._attempt, "*.beat"))
        beats = sorted((int(n), name, status) for name, n, status, _ in map(_fields, files))
        newest = {name: (beat, status) for beat, name, status in beats}
        now, living = time.monotonic(), {}
        for name, (beat, status) in newest.items():
            if name not in self._last_beats or self._last_beats[name][0] < beat:
                self._last_beats[name] = beat, now
            if now - self._last_beats[name][1] < DEAD_SECONDS:
                living[name] = status
        self.has_deaths = len(living) < len(newest)
        return living

    @property
    def pause_seconds(self) -> float:
        """Returns the time to wait between two listings."""
        return REMOTE_POLL_SECONDS if self._dir.retry.is_remote else POLL_SECONDS


class SaveBoard(BoardReader):
    """An actor is on the board during the `with` block. Its name starts with its `kind`."""

    def __init__(self, checkpoint_dir: LocalCheckpointDir, epoch: int, kind: str) -> None:
        super().__init__(checkpoint_dir, epoch)
        self.first_epoch = epoch
        self.name = f"{kind}-{uuid.uuid4().hex[:12]}"
        self._status: Status = "busy"
        self.folder = checkpoint_dir.staging_dir(0, self._attempt)
        self._beats, self._lock, self._left = count(), threading.Lock(), threading.Event()
        self._files: list[Path] = []

    def __enter__(self) -> Self:
        self._dir.retry.call(self._beat)
        threading.Thread(target=self._keep_beating, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._left.set()
        with self._lock:
            self._remove(self._files)

    @property
    def pause_seconds(self) -> float:
        return max(super().pause_seconds, len(self._last_beats) / LISTINGS_PER_SECOND)

    def announce(self, status: Status) -> None:
        self._status = status
        self._dir.retry.call(self._beat)

    def _keep_beating(self) -> None:
        while not self._left.wait(BEAT_SECONDS):
            with suppress(Exception):  # The next beat tries again.
                self._beat()

    def _beat(self) -> None:
        with self._lock:
            if self._left.is_set():
                return
            make_folder(self.folder)
            file = self.folder / f"{self.name}.{next(self._beats)}.{self._status}.beat"
            file.write_bytes(b"")
            # The previous file stays, so that a listing which is under way finds one of the two.
            self._remove(self._files[:-1])
            self._files = [*self._files[-1:], file]

    def _remove(self, files: list[Path]) -> None:
        for file in files:
            with suppress(Exception):  # The credentials may not allow it. Readers take the newest.
                file.unlink()


def wait_for_savers(checkpoint_dir: LocalCheckpointDir, on_wait: Callable[[], None]) -> None:
    """Returns once no actor of the run is saving. It calls `on_wait` once if it has to wait."""
    board = BoardReader(checkpoint_dir, "*")
    if board.statuses():
        on_wait()
        while board.statuses():
            time.sleep(board.pause_seconds)


def _fields(file: Path) -> list[str]:
    return file.name.split(".")
