"""This module receives the requests of `stop` and `save`, and tells `status` about the driver.

A thread does all the I/O, so a slow disk or an outage of S3 cannot hold up the controller.
"""

import os
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial

from orchestrator.common.secrets import hide_secrets
from orchestrator.config.ray_job import job_name
from orchestrator.record.driver_file import DRIVER_FILE, Answer, DriverFile, list_requests
from orchestrator.record.folder import RunFolder

POLL_SECONDS, REMOTE_POLL_SECONDS = 0.25, 2.0
REWRITE_SECONDS = 5  # The driver's file is written at least this often, to show that it is alive.
CLOSING_SECONDS = 10


class Inbox:
    def __init__(self) -> None:
        self.is_stop_asked = False
        self.waiting = ""  # The controller says here what the run waits for, if anything.
        self.head_problem = ""  # This replaces `waiting`, as a lost head blocks the controller.
        self._answers: dict[str, Answer] = {}
        self._new_saves: list[str] = []
        self._taken_saves: list[str] = []
        self._lock = threading.Lock()

    @contextmanager
    def serving(self, folder: RunFolder) -> Iterator[None]:
        """Takes requests while the block runs. The caller must hold the folder's lock."""
        names = uuid.uuid4().hex[:12], socket.gethostname(), os.getpid()
        self._file = DriverFile(*names, started_at=time.time(), time=0, is_job=bool(job_name()))
        self._folder, closed = folder, threading.Event()
        self.poll()
        thread = threading.Thread(target=self._serve, args=[closed], daemon=True)
        thread.start()
        try:
            yield
        finally:
            closed.set()
            thread.join(CLOSING_SECONDS)

    def take_saves(self) -> bool:
        """Returns whether a new save is wanted. Requests that come during a save get the next."""
        with self._lock:
            if self._taken_saves or not self._new_saves:
                return False
            self._taken_saves, self._new_saves = self._new_saves, []
            return True

    def end_saves(self, answer: int | str) -> Callable[[], None]:
        """Ends the save that was taken, and returns a function that publishes its answer."""
        taken, self._taken_saves = self._taken_saves, []
        answer = hide_secrets(answer) if isinstance(answer, str) else answer
        return partial(self._answer, taken, answer)

    def _answer(self, requests: list[str], answer: Answer) -> None:
        with self._lock:
            self._answers |= dict.fromkeys(requests, answer)

    def poll(self) -> None:
        """Reads the requests, and writes the driver's file if that is due."""
        with suppress(Exception):  # The next poll tries again, and the run does not depend on it.
            self._folder.reclaim()  # This raises if the folder now belongs to another driver.
            self._read_requests()
            with self._lock:
                waiting = self.head_problem or self.waiting
                new = replace(self._file, waiting=waiting, answers=dict(self._answers))
            if new != self._file or abs(time.time() - new.time) >= REWRITE_SECONDS:
                (new := replace(new, time=time.time())).write(self._folder.uri)
                self._file = new

    def _read_requests(self) -> None:
        requests = list_requests(self._folder.uri)
        ours = [request for request in requests if request.driver == self._file.id]
        with self._lock:
            new = [request for request in ours if request.id not in self._answers]
            self.is_stop_asked |= any(request.kind == "stop" for request in new)
            self._new_saves += [request.id for request in new if request.kind == "save"]
            self._answers = {request.id: self._answers.get(request.id) for request in ours}

    def _serve(self, closed: threading.Event) -> None:
        while not closed.wait(REMOTE_POLL_SECONDS if self._folder.remote else POLL_SECONDS):
            self.poll()
        with suppress(Exception):  # Files that are left behind do no harm.
            self._folder.reclaim()
            (self._folder.uri / DRIVER_FILE).unlink(missing_ok=True)
            for request in list_requests(self._folder.uri):
                (self._folder.uri / request.file_name).unlink(missing_ok=True)
