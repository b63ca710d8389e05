"""Runs one function in a child process, which reports to the command through a pipe."""

import multiprocessing
import os
import pkgutil
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from benchmarks.gpu.options import Options
from benchmarks.gpu.results import FAILED, OUT_OF_TIME, Record
from tests.support.without_ray import block_imports

CASE_SHARE_OF_TIME = 0.5
"""A case that hangs on a GPU leaves the rest of the part's time to the others."""
PRELOADED = ["tests.support.preload", "benchmarks.gpu.contender"]


class Child:
    """Calls `function(pipe, temporary_folder, options, *args)`, with Ray and Hydra blocked.

    The function is given by name, so that only the child spends time on its imports. The process
    is spawned, because CUDA does not survive a fork. A rehearsal forks it, to import torch once.
    """

    def __init__(self, function: str, options: Options, *args: Any) -> None:
        context: Any = multiprocessing.get_context("forkserver" if options.rehearse else "spawn")
        context.set_forkserver_preload(PRELOADED)
        self._options = options
        self._pipe, end = context.Pipe()
        self._temp = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        work = end, Path(self._temp.name), function, options, args
        self._process = context.Process(target=_main, args=work)
        self._process.start()
        end.close()
        self.failure: Record = {}
        """After `messages` has ended, this says why the function did not finish."""

    def send(self, message: object) -> None:
        with suppress(OSError):  # The process has ended, and `messages` says why.
            self._pipe.send(message)

    def messages(self, deadline: float) -> Iterator[Record]:
        """Yields what the function sends, until it ends or `time.monotonic()` is `deadline`."""
        if not self._options.rehearse:
            seconds = CASE_SHARE_OF_TIME * self._options.part_seconds
            deadline = min(deadline, time.monotonic() + seconds)
        while self._pipe.poll(max(deadline - time.monotonic(), 0)):
            try:
                message = self._pipe.recv()
            except (EOFError, ConnectionError):
                self._process.join(5)
                note = f"Its process ended with status {self._process.exitcode}. See log.txt."
                message = {"failure": {"outcome": FAILED, "note": note}}
            if "failure" in message:
                self.failure = message["failure"]
                return
            yield message
        self.failure = {"outcome": OUT_OF_TIME}

    def kill(self) -> None:
        """Ends the process and those that it started, which frees their GPU memory."""
        if not self._pipe.closed:
            self._pipe.close()
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.kill()
            self._process.join()
            self._temp.cleanup()


def _main(
    pipe: Connection, folder: Path, function: str, options: Options, args: tuple[Any, ...]
) -> None:
    os.setpgid(0, 0)
    output = os.open(options.log, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o644)
    os.dup2(output, 1)
    os.dup2(output, 2)
    block_imports()
    failure = {}
    try:
        pkgutil.resolve_name(function)(pipe, folder, options, *args)
    except Exception as error:
        note = f"{type(error).__name__}: {error}"
        failure = {"outcome": FAILED, "note": note, "error": traceback.format_exc()}
    sys.stdout.flush()
    pipe.send({"failure": failure})
