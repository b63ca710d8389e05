"""Encoding batches in order, on all of this machine's cores, with few in memory at a time."""

import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import TypeVar

from orchestrator.data.encoder import Encoded, Encoder
from orchestrator.data.rows import Record

Pool = Callable[[Encoder, Iterable[list[Record]]], Iterator[Encoded]]
T = TypeVar("T")
_encoder: Encoder


def ahead(started: Iterable[T], count: int) -> Iterator[T]:
    """Gives each item once `count` later ones have been started."""
    waiting: deque[T] = deque()
    for item in started:
        waiting.append(item)
        if len(waiting) > count:
            yield waiting.popleft()
    yield from waiting


def in_this_process(encoder: Encoder, batches: Iterable[list[Record]]) -> Iterator[Encoded]:
    return map(encoder, batches)


def on_all_cores(encoder: Encoder, batches: Iterable[list[Record]]) -> Iterator[Encoded]:
    """Forked, as a spawned process would run the user's script again."""
    cores = len(os.sched_getaffinity(0))
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    with ProcessPoolExecutor(
        cores, multiprocessing.get_context("fork"), _adopt, (encoder,)
    ) as pool:
        for future in ahead((pool.submit(_encode, batch) for batch in batches), 2 * cores):
            yield future.result()


def _adopt(encoder: Encoder) -> None:
    global _encoder
    _encoder = encoder
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_end_with_the_parent, daemon=True).start()


def _end_with_the_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)


def _encode(batch: list[Record]) -> Encoded:
    return _encoder(batch)
