"""Uploads objects to a store over several connections, with a bound on the memory in use."""

import io
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import IO, Any, Self


class ConcurrentUploads:
    """Use it in a `with` block, which ends when all uploads have, and raises if one failed.

    s3fs sends the parts of one open file one after another, so many small objects are faster.
    At most `connections + 1` of them are in memory.
    """

    def __init__(self, connections: int) -> None:
        self._connections = connections
        self._pool = ThreadPoolExecutor(connections, "upload")
        self._running: set[Future[Any]] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        with self._pool:
            if not error_type:
                self._wait_until_running(0)

    @contextmanager
    def open(self, path: Any) -> Iterator[IO[bytes]]:
        """Gives a file in memory, whose upload starts at the end of the `with` block."""
        yield (file := io.BytesIO())
        self._wait_until_running(self._connections - 1)
        self._running.add(self._pool.submit(path.fs.pipe_file, path.path, file.getvalue()))

    def _wait_until_running(self, most: int) -> None:
        while len(self._running) > most:
            done, self._running = wait(self._running, return_when=FIRST_COMPLETED)
            for upload in done:
                upload.result()
