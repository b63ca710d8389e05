"""Laying documents out in sequences."""

from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator
from typing import NamedTuple


class Span(NamedTuple):
    """A stretch of one document, in the stream of all tokens."""

    start: int
    length: int


def cut(lengths: Iterable[int], seq_len: int, start: int = 0) -> Iterator[Span]:
    """A document that fits a sequence stays whole. A longer one goes on in the next."""
    for length in lengths:
        for done in range(0, length, seq_len):
            yield Span(start + done, min(seq_len, length - done))
        start += length


def pack(spans: Iterable[Span], seq_len: int) -> list[list[Span]]:
    """Best fit, longest first: each span goes into the fullest sequence that has room for it."""
    sequences: list[list[Span]] = []
    room: list[tuple[int, int]] = []  # tokens free and the sequence's number, sorted
    for span in sorted(spans, key=lambda span: -span.length):
        place = bisect_left(room, (span.length, 0))
        if place < len(room):
            free, number = room.pop(place)
        else:
            free, number = seq_len, len(sequences)
            sequences.append([])
        sequences[number].append(span)
        if free > span.length:
            insort(room, (free - span.length, number))
    return sequences
