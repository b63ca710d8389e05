"""This module cuts documents to the sequence length, and packs them into sequences."""

from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator
from typing import NamedTuple


class Span(NamedTuple):
    start: int  # This is an offset into the cache's tokens.
    length: int  # A span covers all or part of one document.


def cut(lengths: Iterable[int], seq_len: int, start: int = 0) -> Iterator[Span]:
    """Yields spans of at most `seq_len` tokens. A document that fits in a sequence is one span."""
    for length in lengths:
        for done in range(0, length, seq_len):
            yield Span(start + done, min(seq_len, length - done))
        start += length


def pack(spans: Iterable[Span], seq_len: int) -> list[list[Span]]:
    """Packs the spans by best fit, longest first: each joins the fullest sequence with room."""
    sequences: list[list[Span]] = []
    open_sequences: list[tuple[int, int]] = []  # This sorted list has (free tokens, index) pairs.
    for span in sorted(spans, key=lambda span: -span.length):
        best = bisect_left(open_sequences, (span.length, 0))
        if best < len(open_sequences):
            free, number = open_sequences.pop(best)
        else:
            free, number = seq_len, len(sequences)
            sequences.append([])
        sequences[number].append(span)
        if free > span.length:
            insort(open_sequences, (free - span.length, number))
    return sequences
