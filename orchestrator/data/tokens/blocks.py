"""This module stores an array in compressed blocks, and verifies each block whenever it is read.

The file NAME holds the blocks. NAME.blocks holds, for each block, the offset of its end and its
CRC-32. Within a block, the first bytes of all items come first, then the second bytes, and so on.
zstd then reduces the unused high bytes to almost nothing.
"""

import os
import struct
import sys
import weakref
import zlib
from collections.abc import Callable, Iterable
from functools import lru_cache
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from strategies import UserError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

BLOCK_BYTES = 8192
BLOCKS_KEPT = 1024  # A reader keeps this many verified blocks in memory.
TABLE_SUFFIX = ".blocks"
ENTRY = struct.Struct("<QI")  # An entry of the table is a block's end offset and its checksum.


class DamagedCache(UserError):
    def __init__(self, file: Path, reason: str) -> None:
        super().__init__(file, reason)
        self.file, self.reason = file, reason

    @property
    def problem(self) -> str:
        return f"The token cache's file {self.file} {self.reason}."

    def __str__(self) -> str:
        return f"{self.problem} Run prepare with the same keys, which builds the cache again."

    @classmethod
    def unreadable(cls, file: Path, error: OSError) -> "DamagedCache":
        is_missing = isinstance(error, FileNotFoundError)
        return cls(file, "is missing" if is_missing else f"cannot be read ({error.strerror})")


class BlockWriter:
    """This class appends to an array's two files. `key` names the cache and the array."""

    def __init__(self, data: IO[bytes], table: IO[bytes], key: str, item: np.dtype[Any]) -> None:
        self._data, self._table, self._key, self._item = data, table, key, item
        self._compressor = zstd.ZstdCompressor(level=1)
        self.pending = b""  # These items do not fill a block yet.
        self.checksum = 0  # This CRC-32 is that of all items, so it does not depend on zstd.

    def append(self, items: NDArray[Any]) -> None:
        raw = items.astype(self._item.base, copy=False).tobytes()
        self.checksum = zlib.crc32(raw, self.checksum)
        raw = self.pending + raw
        whole = len(raw) - len(raw) % BLOCK_BYTES
        for start in range(0, whole, BLOCK_BYTES):
            self._write_block(raw[start : start + BLOCK_BYTES])
        self.pending = raw[whole:]

    def finish(self) -> dict[str, int]:
        """Writes the last block, and returns what the cache's metadata records about the array."""
        raw_bytes = self._table.tell() // ENTRY.size * BLOCK_BYTES + len(self.pending)
        if self.pending:
            self._write_block(self.pending)
        length = raw_bytes // self._item.itemsize
        return {"length": length, "bytes": self._data.tell(), "crc32": self.checksum}

    def _write_block(self, raw: bytes) -> None:
        planes = np.frombuffer(raw, np.uint8).reshape(-1, self._item.itemsize).T
        block = self._compressor.compress(planes.tobytes(), zstd.ZstdCompressor.FLUSH_FRAME)
        checksum = _checksum(block, self._key, self._table.tell() // ENTRY.size)
        self._data.write(block)
        self._table.write(ENTRY.pack(self._data.tell(), checksum))


class BlockArray:
    """This class reads an array. `recorded` is the result of `BlockWriter.finish`."""

    def __init__(self, path: Path, key: str, item: np.dtype[Any], recorded: dict[str, int]) -> None:
        self._item, self._length, self.size = item, recorded["length"], recorded["bytes"]
        self._items_per_block = BLOCK_BYTES // item.itemsize
        self._blocks = -(-self._length // self._items_per_block)
        table = _File(path.with_name(path.name + TABLE_SUFFIX), self._blocks * ENTRY.size)
        data = _File(path, recorded["bytes"])

        def verified(number: int) -> bytes:
            entries = table.read(max(number - 1, 0) * ENTRY.size, (2 if number else 1) * ENTRY.size)
            start = ENTRY.unpack_from(entries)[0] if number else 0
            stop, checksum = ENTRY.unpack(entries[-ENTRY.size :])
            if not start < stop <= min(start + 2 * BLOCK_BYTES, recorded["bytes"]):
                raise DamagedCache(table.path, f"is damaged at the entry of block {number:,}")
            if _checksum(block := data.read(start, stop - start), key, number) != checksum:
                raise DamagedCache(path, f"does not match its checksum at byte {start:,}")
            return block

        @lru_cache(BLOCKS_KEPT)
        def planes(number: int) -> NDArray[np.uint8]:
            raw = zstd.ZstdDecompressor().decompress(verified(number))
            return np.frombuffer(raw, np.uint8).reshape(item.itemsize, -1)

        self._verified, self._planes = verified, planes

    def __len__(self) -> int:
        return self._length

    def read(self, spans: Iterable[Iterable[int]]) -> NDArray[Any]:
        """Returns the items of these (start, length) spans, one after the other."""
        parts, size = [], self._items_per_block
        for start, length in spans:
            for number in range(start // size, (start + length - 1) // size + 1):
                offset = start - number * size
                parts.append(self._planes(number)[:, max(offset, 0) : offset + length])
        planes = np.concatenate(parts, axis=1)
        items = np.empty(planes.shape[::-1], np.uint8)
        for number, plane in enumerate(planes):  # This is faster than one transposing copy.
            items[:, number] = plane
        return np.frombuffer(items.data, self._item)

    def verify(self, advance: Callable[[int], None]) -> None:
        """Verifies every block, and calls `advance` with the number of bytes in each stretch."""
        for first in range(0, self._blocks, BLOCKS_KEPT):
            numbers = range(first, min(first + BLOCKS_KEPT, self._blocks))
            advance(sum(len(self._verified(number)) for number in numbers))


class _File:
    """This class reads with `pread`, as a memory map of a file that shrinks kills the process."""

    def __init__(self, path: Path, size: int) -> None:
        self.path = path
        try:
            self._descriptor = os.open(path, os.O_RDONLY)
            weakref.finalize(self, os.close, self._descriptor)
            found = os.fstat(self._descriptor).st_size
        except OSError as error:
            raise DamagedCache.unreadable(path, error) from None
        if found != size:
            raise DamagedCache(path, f"has {found:,} bytes instead of {size:,}")

    def read(self, offset: int, count: int) -> bytes:
        try:
            found = os.pread(self._descriptor, count, offset)
        except OSError as error:
            raise DamagedCache.unreadable(self.path, error) from None
        if len(found) < count:
            raise DamagedCache(self.path, "has been truncated")
        return found


def _checksum(block: bytes, key: str, number: int) -> int:
    """Includes the block's place, so that a valid block from elsewhere does not pass."""
    return zlib.crc32(block, zlib.crc32(f"{key} {number}".encode()))
