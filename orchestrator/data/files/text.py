"""This module decodes a text file, and refuses what is not text with the number of the line."""

import codecs
import io
import json
import re
from collections.abc import Callable, Iterator
from typing import IO

from orchestrator.data.records.rows import Record, TextChunk
from strategies import UserError

UNDECODABLE = "\udc80"  # No valid text has this character, which stands for bytes that are invalid.
MISREAD_UTF8 = re.compile("[ÂÃ]|â€")
"""Western encodings show the accented letters and the punctuation of UTF-8 as these characters."""
codecs.register_error(__name__, lambda error: (UNDECODABLE, error.end))


def encoding_of(start: bytes, named: str | None) -> str:
    """Returns the encoding that the file's first bytes show, or else the one that is named."""
    shown = json.detect_encoding(start[:4])
    return codecs.lookup(named or shown).name if shown == "utf-8" else shown


def row_too_long(origin: str, limit: int) -> UserError:
    return UserError(
        f"{origin}: a row may have {limit:,} characters, and this one has more. "
        "Split it into several rows, or save it as a text file, which may have any size."
    )


def chunks(read: Callable[[], str], name: str) -> Iterator[Record]:
    """Yields what `read` returns, until that is empty, as the chunks of one document."""
    current, opens = read(), True
    while current:
        following = read()
        if current.strip() or following or not opens:
            yield Record(name, TextChunk(current, opens, closes=not following), len(current))
        current, opens = following, False


class TextReader:
    """This reads a file in pieces or in lines. Every kind of line ending becomes a line feed."""

    def __init__(self, raw: IO[bytes], name: str, encoding: str, row_limit: int) -> None:
        self.name, self.row_limit = name, row_limit
        self._encoding = encoding.removesuffix("-sig")
        self._text = io.TextIOWrapper(raw, encoding, errors=__name__)
        self._line = 1

    def origin(self, line: int) -> str:
        return f"{self.name}, line {line}"

    def read(self, size: int) -> str:
        """Returns `size` characters, and up to as many more to reach the end of a line."""
        return self._checked(self._text.read(size) + self._text.readline(size))

    def lines(self) -> Iterator[str]:
        while line := self._text.readline(self.row_limit + 1):
            if len(line) > self.row_limit:
                raise row_too_long(self.origin(self._line), self.row_limit)
            yield self._checked(line)

    def _checked(self, text: str) -> str:
        if "\0" in text:
            origin = self.origin(self._line + text.count("\n", 0, text.index("\0")))
            raise UserError(f"{origin} holds NUL bytes, so it is not text. Save it as UTF-8.")
        if not text.isascii():
            self._check_encoding(text)
            # Files that were joined keep their byte-order marks.
            text = text.lstrip("\ufeff").replace("\n\ufeff", "\n")
        self._line += text.count("\n")
        return text

    def _check_encoding(self, text: str) -> None:
        if UNDECODABLE in text:
            line = self._line + text.count("\n", 0, text.index(UNDECODABLE))
            raise UserError(
                f"{self.name} is not {self._encoding} text, at line {line}. Save it as UTF-8, or "
                "name its encoding: data.encoding=cp1252 suits most files from Windows."
            )
        if self._encoding.startswith("utf"):
            return
        for number, content in enumerate(text.split("\n"), self._line):
            if _is_utf8(content, self._encoding):
                raise UserError(
                    f"{self.origin(number)} is UTF-8, but data.encoding is {self._encoding}. "
                    "Save all the data as UTF-8, and remove that key."
                )


def _is_utf8(line: str, encoding: str) -> bool:
    """Returns whether a line's bytes are valid UTF-8, in a way that is too unlikely for chance."""
    try:
        decoded = (raw := line.encode(encoding)).decode()
    except UnicodeError:
        return False
    return len(raw) - len(decoded) >= 12 or bool(MISREAD_UTF8.search(line))
