"""Which boxes of which step are in memory, and whether they make a whole. It needs no torch."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

from orchestrator.state.manifest import Progress


class Extent(NamedTuple):
    """A box without its numbers."""

    name: str
    shape: tuple[int, ...]
    offset: tuple[int, ...]
    size: tuple[int, ...]
    dtype: str = "float32"


class Moment(NamedTuple):
    """One layout cut the boxes of a moment. So any two are the same, or do not overlap."""

    step: int
    generation: int


@dataclass(frozen=True)
class Part:
    """Some of one rank's boxes."""

    name: str
    moment: Moment
    extents: tuple[Extent, ...]
    progress: Progress
    total: int
    """How many numbers the whole state has."""
    recent: tuple[dict[str, Any], ...] = ()
    """The metrics of the steps that led here, in case the driver has not had them."""


class Place(NamedTuple):
    """Where a box is: with which keeper, in which part, and which of that part's boxes."""

    keeper: Any
    part: str
    number: int


@dataclass(frozen=True)
class Whole:
    """Every box of one moment, each in one place."""

    moment: Moment
    progress: Progress
    places: Mapping[Extent, Place]
    recent: Sequence[dict[str, Any]]


_Kept = tuple[Any, Part]


def newest_whole(
    kept: Iterable[_Kept], recorded: int, offered: Iterable[_Kept] = ()
) -> Whole | None:
    """Finds the newest complete state in these parts, each of which comes with its keeper.

    A box is taken from `offered` only if it is not in `kept`. Keepers of the same boxes each get
    an even share of them, so that no single one serves a whole restore.

    `recorded` is the last step whose metrics the driver has. A moment that would leave a gap in
    them does not count.
    """
    by_moment: dict[Moment, tuple[list[_Kept], list[_Kept]]] = defaultdict(lambda: ([], []))
    for preference, source in enumerate((kept, offered)):
        for keeper, part in source:
            by_moment[part.moment][preference].append((keeper, part))
    for moment, sources in sorted(by_moment.items(), key=lambda item: item[0], reverse=True):
        places: dict[Extent, Place] = {}
        load: Counter[Any] = Counter()
        for source in sources:
            copies: dict[tuple[Extent, ...], list[_Kept]] = defaultdict(list)
            for keeper, part in source:
                copies[part.extents].append((keeper, part))
            for equal in sorted(copies.values(), key=len):
                _spread(equal, places, load)
        parts = [part for source in sources for _, part in source]
        recent = max((part.recent for part in parts), key=len)
        if load.total() == parts[0].total and moment.step - len(recent) <= recorded:
            return Whole(moment, parts[0].progress, places, recent)
    return None


def _spread(copies: list[_Kept], places: dict[Extent, Place], load: Counter[Any]) -> None:
    """Places the new boxes of these equal parts, the largest first, on the least loaded keeper."""
    extents = copies[0][1].extents
    sizes = {n: prod(extent.size) for n, extent in enumerate(extents) if extent not in places}
    heap = sorted((load[keeper], n, keeper, part.name) for n, (keeper, part) in enumerate(copies))
    for number in sorted(sizes, key=sizes.__getitem__, reverse=True):
        numbers, order, keeper, name = heap[0]
        places[extents[number]] = Place(keeper, name, number)
        heapq.heapreplace(heap, (numbers + sizes[number], order, keeper, name))
    added = [(keeper, numbers - load[keeper]) for numbers, _, keeper, _ in heap]
    for keeper, numbers in added:
        load[keeper] += numbers
