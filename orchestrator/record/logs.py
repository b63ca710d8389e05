"""This module appends to a run's .jsonl files, and reads their intact lines back."""

import errno
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

METRICS, EVENTS, SAMPLES = "metrics.jsonl", "events.jsonl", "samples.jsonl"
Line = dict[str, Any]
NUMBER, OPTIONAL_NUMBER = (int, float), (int, float, type(None))
MAX_MAGNITUDE = 1e40  # No float32 is larger.


def append_line(path: Path, line: Line) -> None:
    with path.open("ab+", buffering=0) as file:
        size = file.tell()
        lacks_newline = size and os.pread(file.fileno(), 1, size - 1) != b"\n"
        text = (b"\n" if lacks_newline else b"") + json.dumps(line).encode() + b"\n"
        if file.write(text) < len(text):
            file.truncate(size)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def read_lines(path: Path, containing: str = "") -> list[Line]:
    """Parses the lines that contain the given text. It skips a line that is torn or damaged."""
    found, wanted = [], containing.encode()
    with suppress(FileNotFoundError), path.open("rb") as file:
        for text in (text for text in file if wanted in text):
            with suppress(ValueError):
                if has_fields(line := json.loads(text), {"step": int}):
                    found.append(line)
    return found


def identity_of_step(metrics: Line) -> tuple[int, Any]:
    """A step that is repeated after a failure has a new line, which has another time."""
    return metrics["step"], metrics.get("time")


def has_fields(line: Any, types: Mapping[str, Any]) -> bool:
    """Returns whether each of these fields has its type. An absent field counts as None."""
    return isinstance(line, dict) and all(
        isinstance(value := line.get(name), kind)
        and (not isinstance(value, NUMBER) or abs(value) < MAX_MAGNITUDE)
        for name, kind in types.items()
    )
