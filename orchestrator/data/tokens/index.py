"""This module writes a token cache's index, in chunks, so that memory use stays constant.

`spans`, of shape [spans, 2], holds the start and the length of each span of tokens. With
`bounds`, of shape [sequences + 1], sequence i consists of spans[bounds[i]:bounds[i + 1]].
"""

import math
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, chain, islice, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from orchestrator.data.tokens import packing
from orchestrator.data.tokens.blocks import BlockWriter
from orchestrator.data.tokens.cache_files import EVAL_PREFIX
from orchestrator.data.tokens.packing import Span

CHUNK_SIZE = 2**16
Ends = NDArray[np.int64]  # Shape [documents]: each document ends just before this token offset.


class FileSplit(NamedTuple):
    train: range  # Both ranges are offsets into the cache's tokens.
    eval: range


def split(
    ends: Ends, documents: Sequence[int], fraction: float, chat_files: Container[int]
) -> list[FileSplit]:
    """Holds out the last `fraction` of each file's documents for evaluation.

    `documents` is each file's document count. The first document stays in training, unless
    `fraction` is 1. A file that is a single text, and not a conversation, is split by tokens.
    """

    def start_of(document: int) -> int:
        return int(ends[document - 1]) if document else 0

    splits = []
    for number, (first, last) in enumerate(pairwise([0, *accumulate(documents)])):
        start, stop, count = start_of(first), start_of(last), last - first
        if fraction == 1:
            boundary = start
        elif count == 1 and number not in chat_files:
            boundary = stop - round((stop - start) * fraction)
        else:
            held_out = min(math.ceil(round(count * fraction, 6)), max(count - 1, 0))
            boundary = start_of(last - held_out)
        splits.append(FileSplit(range(start, boundary), range(boundary, stop)))
    return splits


def write(
    writers: Mapping[str, BlockWriter],
    ends: Ends,
    splits: Sequence[FileSplit],
    groups: Sequence[int],
    seq_len: int,
    window: int | None,
) -> list[int]:
    """Writes the index arrays, and returns the number of training sequences in each group.

    `groups` gives the number of files in each group that is packed separately. `window` is how many
    spans are packed at a time, and None turns packing off.
    """

    def sequences(parts: Iterable[range]) -> Iterator[list[Span]]:
        cuts = (packing.cut(_lengths(ends, part), seq_len, part.start) for part in parts)
        spans = chain.from_iterable(cuts)
        while chunk := list(islice(spans, window or CHUNK_SIZE)):
            yield from packing.pack(chunk, seq_len) if window else ([span] for span in chunk)

    held_out = writers[f"{EVAL_PREFIX}spans"], writers[f"{EVAL_PREFIX}bounds"]
    _write_arrays(*held_out, [sequences(file.eval for file in splits)])
    bounds = pairwise([0, *accumulate(groups)])
    train = [sequences(file.train for file in splits[a:b]) for a, b in bounds]
    return _write_arrays(writers["spans"], writers["bounds"], train)


def _lengths(ends: Ends, part: range) -> Iterator[int]:
    first, last = np.searchsorted(ends, [part.start + 1, part.stop]).tolist()
    starts = range(first, last, CHUNK_SIZE)
    inner = (ends[at : min(at + CHUNK_SIZE, last)].tolist() for at in starts)
    boundaries = chain([part.start], chain.from_iterable(inner), [part.stop])
    return (stop - start for start, stop in pairwise(boundaries))


def _write_arrays(
    spans: BlockWriter, bounds: BlockWriter, groups: Sequence[Iterator[list[Span]]]
) -> list[int]:
    counts, total = [0] * len(groups), 0
    bounds.append(np.array([0]))
    for number, group in enumerate(groups):
        while chunk := list(islice(group, CHUNK_SIZE)):
            spans.append(np.array(list(chain(*chunk))))
            bounds.append(totals := total + np.cumsum(list(map(len, chunk))))
            total, counts[number] = int(totals[-1]), counts[number] + len(chunk)
    return counts
