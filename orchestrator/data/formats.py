"""Streaming the records of a file, whatever its format. What they mean is for `rows` to say."""

import codecs
import csv
import io
import json
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import chain, islice
from typing import IO, Any, NamedTuple

from fsspec.compression import compr

from orchestrator.config.schema import DataConfig
from orchestrator.data import rows
from orchestrator.data.locate import DataFile, reading
from orchestrator.data.rows import Piece, Record
from strategies import UserError

ROW_LIMIT = 64 * 2**20
BATCH_CHARACTERS = 2**20
LINES_ABOVE_A_HEADER = 20
DELIMITERS = {"csv": ",;\t|", "tsv": "\t"}


_Line = tuple[int, str, list[str]]
"""Its number, a delimiter, and the cells that this gives."""


class Batch(NamedTuple):
    records: list[Record]
    bytes_read: int
    """Of the file, so far."""


def batches(file: DataFile, data: DataConfig, piece: int = BATCH_CHARACTERS) -> Iterator[Batch]:
    """A text file comes in pieces of about `piece` characters."""
    with reading(file.name), ExitStack() as stack:
        raw = stack.enter_context(file.open())
        unpacked = stack.enter_context(compr[file.compression](raw, mode="rb"))
        records: list[Record] = []
        size = 0
        for record in _records(unpacked, file, data, piece):
            records.append(record)
            if (size := size + record.size) >= BATCH_CHARACTERS:
                yield Batch(records, 0 if raw.closed else raw.tell())
                records, size = [], 0
        if records:
            yield Batch(records, file.size)


def _records(raw: Any, file: DataFile, data: DataConfig, piece: int) -> Iterator[Record]:
    if file.kind in ("parquet", "arrow"):
        return _columnar(raw, file, data.text_field)
    encoding = data.encoding or json.detect_encoding(raw.read(4))
    raw.seek(0)
    text = io.TextIOWrapper(
        raw, "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
    )
    if file.kind == "text":
        return _pieces(text, file.name, piece)
    if file.kind == "rows":
        return _json(text, file.name)
    return _table(_lines(text, file.name), file, data.text_field)


def _checked(text: str, origin: str) -> str:
    _within_limit(len(text), origin)
    if "\0" in text:
        raise UserError(f"{origin} holds NUL bytes, so it is not text. Save it as UTF-8.")
    return text


def _within_limit(size: int, origin: str) -> None:
    if size > ROW_LIMIT:
        raise UserError(
            f"{origin}: a row may have {ROW_LIMIT:,} characters, and this one has more. "
            "Split it into several rows, or save it as a text file, which may have any size."
        )


def _lines(text: IO[str], name: str) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(ROW_LIMIT + 1), ""), 1):
        yield _checked(line, f"{name}, line {number}")


def _pieces(text: IO[str], name: str, size: int) -> Iterator[Record]:
    def read() -> str:
        return _checked(text.read(size), name) + text.readline(size)

    current, opens = read(), True
    while current:
        following = read()
        if current.strip() or following or not opens:
            yield Record(name, Piece(current, opens, closes=not following), len(current))
        current, opens = following, False


def _json(text: IO[str], name: str) -> Iterator[Record]:
    """Lines are left unparsed, so that many processes can share that work."""
    first, is_whole, _ = (start := text.read(4096).lstrip()).partition("\n")
    text.seek(0)
    if start.startswith("[") or (is_whole and re.fullmatch(r"\{(.*[^}\s]\s*[,{[])?\s*", first)):
        yield from _json_stream(text, name, "item" if start.startswith("[") else "")
        return
    for number, line in enumerate(_lines(text, name), 1):
        if line.strip():
            yield Record(f"{name}, line {number}", line, len(line))


class _Feed(NamedTuple):
    read: Callable[[int], bytes]


def _json_stream(text: IO[str], name: str, prefix: str) -> Iterator[Record]:
    """An array, or objects that each span several lines."""
    import ijson

    number, size = 1, 0

    def read(count: int) -> bytes:
        nonlocal size
        _within_limit(size := size + len(more := text.read(count)), f"{name}, row {number}")
        return more.encode()

    try:
        for row in ijson.items(_Feed(read), prefix, use_float=True, multiple_values=True):
            yield Record(f"{name}, row {number}", row if isinstance(row, dict) else [row], size)
            number, size = number + 1, 0
    except ijson.JSONError as error:
        reason = str(error).strip().splitlines()[0]
        raise UserError(f"{name}, row {number} is not valid JSON ({reason}).") from None


def _table(lines: Iterator[str], file: DataFile, text_field: str) -> Iterator[Record]:
    """Every cell is text. The header is the first line whose names make a row that we know."""
    csv.field_size_limit(ROW_LIMIT)
    top = list(islice(lines, LINES_ABOVE_A_HEADER))
    headers = [
        (skipped, delimiter, names)
        for skipped, line in enumerate(top)
        for delimiter in DELIMITERS[file.kind]
        if line.strip() and (names := next(csv.reader([line], delimiter=delimiter)))
    ]
    if not headers:
        return
    known = [header for header in headers if rows.has_shape(header[2], text_field)]
    known = [header for header in known if not _is_in_a_table(header, headers)]
    skipped, delimiter, names = min(known or headers, key=lambda h: (h[0], -len(h[2])))
    if not known:
        raise rows.unknown_columns(f"{file.name}, line {skipped + 1}", names, text_field)

    reader = csv.reader(chain(top[skipped + 1 :], lines), delimiter=delimiter, strict=True)
    quoting = f'A cell with {delimiter!r} or a quote in it must be in quotes, as in "a ""b"" c".'
    while True:
        origin = f"{file.name}, line {skipped + 2 + reader.line_num}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            _within_limit(("field limit" in str(error)) * (ROW_LIMIT + 1), origin)
            raise UserError(f"{origin} is not valid ({error}). {quoting}") from None
        if cells is None:
            return
        if file.kind == "tsv" and any(_is_swallowed(cell, len(names)) for cell in cells):
            raise UserError(f"{origin} opens a quote that takes in the next row. {quoting}")
        if any(map(str.strip, cells[len(names) :])):
            raise UserError(
                f"{origin} has {len(cells)} cells, and the header {len(names)}. {quoting}"
            )
        if any(map(str.strip, cells)) and cells != names:  # files that were joined repeat it
            row = dict(zip(names, chain(cells, [""] * len(names)), strict=False))
            yield Record(origin, row, sum(map(len, cells)))


def _is_in_a_table(line: _Line, lines: list[_Line]) -> bool:
    """Whether the line above is as full. A known name is then only some row's value."""
    number, delimiter, cells = line
    above = [other for n, d, other in lines if (n, d) == (number - 1, delimiter)]
    return len(cells) > 1 and any(len(other) == len(cells) and all(other) for other in above)


def _is_swallowed(cell: str, columns: int) -> bool:
    """Many write TSV with no quoting. A cell that begins with a quote then runs on."""
    return columns > 1 and any(line.count("\t") == columns - 1 for line in cell.split("\n")[1:])


def _columnar(raw: IO[bytes], file: DataFile, text_field: str) -> Iterator[Record]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    if file.kind == "parquet":
        parquet = pq.ParquetFile(raw, buffer_size=2**20, pre_buffer=False)
        names = parquet.schema_arrow.names
        parts = parquet.iter_batches(256, columns=rows.columns_read(names, text_field))
    else:
        has_index = raw.read(6) == b"ARROW1"  # `datasets` writes Arrow's other form, the stream
        raw.seek(0)
        arrow = pa.ipc.open_file(raw) if has_index else pa.ipc.open_stream(raw)
        names = arrow.schema.names
        parts = map(arrow.get_batch, range(arrow.num_record_batches)) if has_index else arrow
    if not rows.has_shape(names, text_field):
        raise rows.unknown_columns(file.name, names, text_field)
    number = 0
    for part in (part.select(rows.columns_read(names, text_field)) for part in parts):
        for start in range(0, len(part), 256):
            some = part.slice(start, 256)
            size = some.nbytes // len(some)
            for row in some.to_pylist(maps_as_pydicts="strict"):
                origin = f"{file.name}, row {(number := number + 1)}"
                if size * len(some) > ROW_LIMIT:
                    _within_limit(len(str(row)), origin)
                yield Record(origin, {n: _without_nulls(cell) for n, cell in row.items()}, size)


def _without_nulls(value: Any) -> Any:
    """A column has one type, so each of its objects has gained the others' keys as nulls."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
