"""This module describes one data file: its name, its format and how to open it."""

import io
import math
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePosixPath
from typing import IO, Any, Literal, NamedTuple

from strategies import UserError

Kind = Literal["text", "rows", "csv", "tsv", "parquet", "arrow"]
KINDS: dict[str, Kind] = {
    **dict.fromkeys((".parquet", ".pq", ".parq"), "parquet"),
    **dict.fromkeys((".arrow", ".feather"), "arrow"),
    **dict.fromkeys((".jsonl", ".jsonlines", ".ndjson", ".ldjson", ".json"), "rows"),
    **{".csv": "csv", ".tsv": "tsv"},
    **dict.fromkeys((".txt", ".text", ".md", ".rst"), "text"),
}
"""If a folder has the same data in several formats, the one that comes first here is read."""
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zst": "zstd", ".zstd": "zstd"}


class Head(NamedTuple):
    """This describes the rows at the start of a file that `data.max_rows` allows."""

    rows: int
    size: int = 0  # The size is in characters.
    digest: bytes = b""


@dataclass(frozen=True)
class DataFile:
    name: str
    filesystem: Any  # This is the fsspec file system that `info` came from.
    info: dict[str, Any]
    is_named: bool = True  # This is false if the file was found through a folder or a glob.
    head: Head | None = None  # If this is set, only these rows are read.

    @property
    def size(self) -> int:
        return self.head.size if self.head else self.info.get("size") or 0

    @property
    def compression(self) -> str | None:
        return COMPRESSIONS.get(self._suffixes[-1])

    @property
    def suffix(self) -> str:
        """Returns the extension of the format, such as ".jsonl" for a.jsonl.gz."""
        return self._suffixes[-2 if self.compression else -1]

    @property
    def kind(self) -> Kind:
        return KINDS.get(self.suffix, "text")

    @cached_property
    def identity(self) -> str:
        """Returns a name that is the same for every path and symbolic link to this file."""
        is_local = "local" in self.filesystem.protocol
        return os.path.realpath(self.info["name"]) if is_local else self.name

    def open(self) -> IO[bytes]:
        """Opens the file. A web file is downloaded, as not every server supports seeking."""
        if "http" not in self.filesystem.protocol:
            return self.filesystem.open(self.info["name"], "rb")
        if self.head:
            download = self.filesystem.open(self.info["name"], "rb", block_size=0)
            return io.BufferedReader(_PartialDownload(download))
        copy = tempfile.TemporaryFile()  # noqa: SIM115
        with self.filesystem.open(self.info["name"], "rb", block_size=0) as download:
            shutil.copyfileobj(download, copy)
        copy.seek(0)
        return copy

    @cached_property
    def _suffixes(self) -> list[str]:
        path = self.name.partition("?")[0] if "http" in self.filesystem.protocol else self.name
        return ["", *PurePosixPath(path.lower()).suffixes]


class _PartialDownload(io.RawIOBase):
    """This file can seek, and is downloaded only as far as it is read."""

    def __init__(self, download: IO[bytes]) -> None:
        self._download, self._copy = download, tempfile.TemporaryFile()  # noqa: SIM115

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence == os.SEEK_END:
            self._fetch(math.inf)
        return self._copy.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        self._fetch(self._copy.tell() + len(buffer))
        return self._copy.readinto(buffer)

    def close(self) -> None:
        self._download.close()
        self._copy.close()
        super().close()

    def _fetch(self, size: float) -> None:
        position = self._copy.tell()
        while self._copy.seek(0, os.SEEK_END) < size and (block := self._download.read(2**20)):
            self._copy.write(block)
        self._copy.seek(position)


@contextmanager
def read_errors(name: str) -> Iterator[None]:
    """Turns any error of a file system or a format's library into a `UserError` about `name`."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
        raise UserError(
            f"Cannot read {name}: {reason.strip().splitlines()[0].rstrip('.')}. "
            "Check that the file is accessible, complete, and in the format of its extension."
        ) from None
