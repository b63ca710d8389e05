"""This module uploads objects over several connections, with a bound on the memory in use."""

import io
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import IO, Any, Self


class ConcurrentUploads:
    """This context manager waits for all uploads at its end, and raises the error of a failed one.

    s3fs uploads the parts of one open file sequentially, so many small objects are faster. At most
    `connections + 1` objects are in memory.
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
                self._wait_until_at_most(0)

    @contextmanager
    def open(self, path: Any) -> Iterator[IO[bytes]]:
        """Yields a file in memory, whose upload starts at the end of the `with` block."""
        yield (file := io.BytesIO())
        self._wait_until_at_most(self._connections - 1)
        self._running.add(self._pool.submit(path.fs.pipe_file, path.path, file.getvalue()))

    def _wait_until_at_most(self, limit: int) -> None:
        while len(self._running) > limit:
            done, self._running = wait(self._running, return_when=FIRST_COMPLETED)
            for upload in done:
                upload.result()
