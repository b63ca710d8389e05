"""This module reads a run's .jsonl files from their ends, so that a long run takes no longer."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from orchestrator.common.storage import is_url
from orchestrator.record.logs import Line, has_fields

FIRST_BLOCK_BYTES, MAX_BLOCK_BYTES = 2**16, 2**22


def last_lines(path: Path, *markers: str) -> Iterator[Line]:
    """Yields the intact lines, the last one first. With `markers`, a line must contain one."""
    wanted = [marker.encode() for marker in markers or ("",)]
    with suppress(FileNotFoundError):
        for block in _blocks_from_the_end(path):
            if not any(marker in block for marker in wanted):
                continue
            for text in reversed(block.split(b"\n")):
                if any(marker in text for marker in wanted) and (line := _parsed(text)):
                    yield line


def _parsed(text: bytes) -> Line | None:
    with suppress(ValueError):
        if has_fields(line := json.loads(text, parse_constant=lambda _: None), {"step": int}):
            return line
    return None


def _blocks_from_the_end(path: Path) -> Iterator[bytes]:
    """Yields blocks of whole lines."""
    end, size, rest = path.stat().st_size, FIRST_BLOCK_BYTES, b""
    while end:
        start = max(end - size, 0)
        block = _read(path, start, end) + rest
        if start:
            rest, _, block = block.partition(b"\n")
        yield block
        end, size = start, min(4 * size, MAX_BLOCK_BYTES)


def _read(path: Any, start: int, end: int) -> bytes:
    if is_url(str(path)):  # An open S3 file would fail if the driver uploaded the log meanwhile.
        return path.fs.cat_file(path.path, start=start, end=end)
    with path.open("rb") as file:
        return os.pread(file.fileno(), end - start, start)
