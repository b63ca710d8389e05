"""This module tokenises batches on all local cores, in order and with bounded memory."""

import multiprocessing
import os
import queue
import signal
import threading
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from typing import TypeVar

from orchestrator.data.encoder import Encoded, Encoder
from orchestrator.data.records.rows import Record
from strategies import UserError

EncodeBatches = Callable[[Encoder, Iterable[list[Record]]], Iterator[Encoded]]
T = TypeVar("T")


class ProcessDied(Exception):
    """A tokenising process has ended without a result. The message says how."""


def prefetch(started: Iterable[T], count: int) -> Iterator[T]:
    """Yields the items in order, while staying `count` items ahead in the iterable."""
    waiting: deque[T] = deque()
    for item in started:
        waiting.append(item)
        if len(waiting) > count:
            yield waiting.popleft()
    yield from waiting


def on_all_cores(encoder: Encoder, batches: Iterable[list[Record]]) -> Iterator[Encoded]:
    """Encodes in forked processes. Spawned processes would run the user's script again."""
    cores = len(os.sched_getaffinity(0))
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    idle: queue.SimpleQueue[_Process] = queue.SimpleQueue()

    def encode(batch: list[Record]) -> Encoded:
        process = idle.get()
        try:
            return process.encode(batch)
        finally:
            idle.put(process)

    with ThreadPoolExecutor(cores) as threads, ExitStack() as stack:
        for _ in range(cores):
            idle.put(process := _Process(encoder))
            stack.callback(process.kill)
        for future in prefetch((threads.submit(encode, batch) for batch in batches), 2 * cores):
            yield future.result()


class _Process:
    """Each process has a pipe of its own, which closes when the process dies.

    `ProcessPoolExecutor` shares one, and waits for ever if a process dies while it writes to that.
    """

    def __init__(self, encoder: Encoder) -> None:
        context = multiprocessing.get_context("fork")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(encoder, theirs))
        self._process.start()
        theirs.close()

    def encode(self, batch: list[Record]) -> Encoded:
        try:
            self._pipe.send(batch)
            result = self._pipe.recv()
        except (EOFError, OSError):
            self._process.join()
            status = self._process.exitcode or 0
            how = f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"
            raise ProcessDied(f"A tokenising process {how}.") from None
        if isinstance(result, Exception):
            raise result
        return result

    def kill(self) -> None:
        self._process.kill()
        self._process.join()


def _serve(encoder: Encoder, pipe: Connection) -> None:
    for number in (signal.SIGINT, signal.SIGHUP):  # A terminal sends these to the parent too.
        signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    with suppress(EOFError, OSError):
        while True:
            batch = pipe.recv()
            try:
                pipe.send(encoder(batch))
            except UserError as error:
                pipe.send(error)
            except Exception:
                pipe.send(RuntimeError(f"A tokenising process failed.\n{traceback.format_exc()}"))


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)
