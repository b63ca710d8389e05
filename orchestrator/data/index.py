"""Which stretches of a cache's tokens make each sequence. Written a window at a time."""

import math
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, chain, islice, pairwise
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from orchestrator.data import packing
from orchestrator.data.packing import Span

HELD_OUT = "held_out_"
"""Before the names of the index files."""
AT_ONCE = 2**16
Ends = NDArray[np.int64]


class Split(NamedTuple):
    """A file's place among all tokens."""

    trained: range
    held_out: range


def split(
    ends: Ends, documents: Sequence[int], fraction: float, dialogues: Container[int]
) -> list[Split]:
    """The last rows of each file are held out. Of a lone text, the last tokens."""

    def start_of(document: int) -> int:
        return int(ends[document - 1]) if document else 0

    splits = []
    for number, (first, last) in enumerate(pairwise([0, *accumulate(documents)])):
        start, stop, count = start_of(first), start_of(last), last - first
        if fraction == 1:
            border = start
        elif count == 1 and number not in dialogues:
            border = stop - round((stop - start) * fraction)
        else:
            border = start_of(last - min(math.ceil(round(count * fraction, 6)), max(count - 1, 0)))
        splits.append(Split(range(start, border), range(border, stop)))
    return splits


def write(
    folder: Path,
    ends: Ends,
    splits: Sequence[Split],
    groups: Sequence[int],
    seq_len: int,
    window: int | None,
) -> list[int]:
    """`groups` counts files that are packed together. Returns how many sequences each gives."""

    def sequences(stretches: Iterable[range]) -> Iterator[list[Span]]:
        spans = chain.from_iterable(
            packing.cut(_lengths(ends, stretch), seq_len, stretch.start) for stretch in stretches
        )
        while some := list(islice(spans, window or AT_ONCE)):
            yield from packing.pack(some, seq_len) if window else ([span] for span in some)

    _write(folder, HELD_OUT, [sequences(one.held_out for one in splits)])
    bounds = pairwise([0, *accumulate(groups)])
    return _write(folder, "", [sequences(one.trained for one in splits[a:b]) for a, b in bounds])


def _lengths(ends: Ends, stretch: range) -> Iterator[int]:
    first, last = np.searchsorted(ends, [stretch.start + 1, stretch.stop]).tolist()
    inner = (ends[at : min(at + AT_ONCE, last)].tolist() for at in range(first, last, AT_ONCE))
    borders = chain([stretch.start], chain.from_iterable(inner), [stretch.stop])
    return (stop - start for start, stop in pairwise(borders))


def _write(folder: Path, prefix: str, groups: Sequence[Iterator[list[Span]]]) -> list[int]:
    counts, total = [0] * len(groups), 0
    with (
        _array_file(folder / f"{prefix}spans.npy", (2,)) as spans,
        _array_file(folder / f"{prefix}bounds.npy", ()) as bounds,
    ):
        bounds.write(np.array([0], "<i8").tobytes())
        for number, group in enumerate(groups):
            while some := list(islice(group, AT_ONCE)):
                spans.write(np.array(list(chain(*some)), "<i8").tobytes())
                totals = total + np.cumsum(list(map(len, some)), dtype="<i8")
                bounds.write(totals.tobytes())
                total, counts[number] = int(totals[-1]), counts[number] + len(some)
    return counts


@contextmanager
def _array_file(path: Path, row: tuple[int, ...]) -> Iterator[IO[bytes]]:
    """NumPy leaves room in a header for the length to grow, so it can be written again."""

    def header(length: int) -> None:
        fields: dict[str, Any] = {"descr": "<i8", "fortran_order": False, "shape": (length, *row)}
        np.lib.format.write_array_header_1_0(file, fields)

    with path.open("wb") as file:
        header(0)
        start = file.tell()
        yield file
        length = (file.tell() - start) // (8 * math.prod(row))
        file.seek(0)
        header(length)
