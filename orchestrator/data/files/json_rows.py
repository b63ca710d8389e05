"""This module finds the rows of a JSON file. They stay unparsed, so many processes can parse."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress

from orchestrator.data.files.text import TextReader, row_too_long
from orchestrator.data.records.rows import Record
from strategies import UserError

READ_CHARACTERS = 2**20
LONGEST_LITERAL = 16  # An error this near the end of what was read may vanish with more text.
UNFINISHED_OBJECT = re.compile(r"\{(.*[^}\s]\s*[,{[])?\s*")
"""This matches the first line of a JSON object that continues on the next line."""
SAVED_BY_COLUMNS = re.compile(r'\s*\{\s*"[^"]*"\s*:\s*(\{\s*"\d+"\s*:|\[)')
SEPARATORS = re.compile(r"[\s,]*")


def records(reader: TextReader, start: str) -> Iterator[Record]:
    """Yields the rows of a file whose text begins with `start`."""
    first, has_newline, _ = (start := start.lstrip()).partition("\n")
    if start.startswith("[") or (has_newline and UNFINISHED_OBJECT.fullmatch(first)):
        found = _values(reader)
    else:
        lines = enumerate(reader.lines(), 1)
        found = (Record(reader.origin(n), line, len(line)) for n, line in lines if line.strip())
    for record in found:
        _check_is_a_row(record)
        yield record
        break
    yield from found


def _values(reader: TextReader) -> Iterator[Record]:
    """Yields the items of arrays, and objects that span several lines."""
    decoder, buffer, position = json.JSONDecoder(), "", 0
    line, number, in_array, has_ended = 1, 1, False, False
    while True:
        start = SEPARATORS.match(buffer, position).end()  # type: ignore[union-attr]
        line, position = line + buffer.count("\n", position, start), start
        origin = f"{reader.origin(line)}, row {number}"
        if buffer.startswith("]" if in_array else "[", position):
            in_array, position = not in_array, position + 1
            continue
        if has_ended and position == len(buffer) and not in_array:
            return
        try:
            end = decoder.raw_decode(buffer, position)[1]
        except json.JSONDecodeError as error:
            is_open = error.msg.startswith("Unterminated")
            if has_ended or not (is_open or error.pos > len(buffer) - LONGEST_LITERAL):
                at = line + buffer.count("\n", position, error.pos)
                reason = f"{error.msg.removesuffix(' at')} at line {at}"
                if is_open or error.pos == len(buffer):
                    reason = "the file ends too early"
                raise UserError(f"{origin} is not valid JSON ({reason}). Correct it.") from None
            if len(buffer := buffer[position:]) > reader.row_limit:
                raise row_too_long(origin, reader.row_limit) from None
            more = reader.read(max(READ_CHARACTERS, len(buffer) // 2))
            buffer, position, has_ended = buffer + more, 0, not more
            continue
        if end - position > reader.row_limit:
            raise row_too_long(origin, reader.row_limit)
        yield Record(origin, buffer[position:end], end - position)
        line, number, position = line + buffer.count("\n", position, end), number + 1, end


def _check_is_a_row(record: Record) -> None:
    """Refuses a whole table in one object, which is what pandas' `to_json` writes by default."""
    if not SAVED_BY_COLUMNS.match(record.value):
        return
    with suppress(ValueError, RecursionError):
        table = json.loads(record.value)
        by_columns = all(
            isinstance(column, dict) and all(map(str.isdigit, column)) for column in table.values()
        )
        if by_columns or table.keys() | {"index"} == {"columns", "index", "data"}:
            raise UserError(
                f"{record.origin} holds a whole table, and not one row. "
                "Save it from pandas with to_json(orient='records', lines=True)."
            )
