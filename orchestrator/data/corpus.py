"""The files of a run's data, taken together: a first look at them, and their fingerprint."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from orchestrator.config.schema import DataConfig
from orchestrator.data import formats, rows
from orchestrator.data.locate import DataFile, Source, locate, reading
from orchestrator.data.rows import Piece, Record
from strategies import UserError

FILES_LOOKED_OVER = 4
WORTH_REMEMBERING = 64 * 2**20
"""The size from which a file's digest is kept, for as long as its store reports no change."""
SIGNS_OF_CHANGE = ("mtime", "created", "ETag", "Last-Modified", "blob_id", "CRC")


def python_documentation() -> list[Record]:
    """The data of a run that names none."""
    from pydoc_data.topics import topics

    return [
        Record(f"Python's help on {name}", Piece(text), len(text))
        for name, text in sorted(topics.items())
    ]


def look_over(data: DataConfig) -> None:
    """Finds the usual mistakes in a moment, before anything slow is started."""
    trained, held_out = locate(data.path), locate(data.eval_path, held_out=True)
    for name in sorted({f.name for f in files_of(trained)} & {f.name for f in files_of(held_out)}):
        raise UserError(
            f"{name} is in both data.path and data.eval_path. Name the files apart, "
            "or hold the end of each out with data.eval_fraction."
        )
    for source in (*trained, *held_out):
        for file in source.files[:FILES_LOOKED_OVER]:
            first = islice(formats.batches(file, data), 2)
            found = [rows.document(r, data.text_field) for batch in first for r in batch.records]
            if file.is_named and not any(found) and len(found) < 1000:
                raise UserError(f"{file.name} is empty. Name a file with text in it.")


def digest(sources: list[Source], root: Path) -> str:
    """Changes whenever the documents do."""
    total = hashlib.sha256()
    if not sources:
        total.update("".join(record.value.text for record in python_documentation()).encode())
    for file in files_of(sources):
        total.update(file.kind.encode() + _digest_of(file, root))
    return total.hexdigest()


def files_of(sources: list[Source]) -> Iterator[DataFile]:
    return (file for source in sources for file in source.files)


def _digest_of(file: DataFile, root: Path) -> bytes:
    signs = [file.facts[name] for name in SIGNS_OF_CHANGE if name in file.facts]
    stamp = json.dumps([file.name, file.size, signs], default=str).encode()
    note = root / "digests" / hashlib.sha256(stamp).hexdigest()
    with suppress(OSError):
        if len(known := note.read_bytes()) == hashlib.sha256().digest_size:
            return known
    total = hashlib.sha256()
    with reading(file.name), file.open() as raw:
        while block := raw.read(2**24):
            total.update(block)
    if signs and file.size >= WORTH_REMEMBERING:
        with suppress(OSError):
            note.parent.mkdir(parents=True, exist_ok=True)
            note.write_bytes(total.digest())
    return total.digest()
