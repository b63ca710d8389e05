"""Which boxes of which step are in memory, and whether they make a whole. It needs no torch."""

from collections import defaultdict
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


def newest_whole(kept: Iterable[tuple[Any, Part]], recorded: int) -> Whole | None:
    """From parts and their keepers. Of two that keep the same box, the earlier is taken.

    `recorded` is the last step whose metrics the driver has. A moment that would leave a gap in
    them does not count.
    """
    by_moment: dict[Moment, list[tuple[Any, Part]]] = defaultdict(list)
    for keeper, part in kept:
        by_moment[part.moment].append((keeper, part))
    for moment, parts in sorted(by_moment.items(), key=lambda item: item[0], reverse=True):
        places: dict[Extent, Place] = {}
        for keeper, part in parts:
            for number, extent in enumerate(part.extents):
                if extent not in places:
                    places[extent] = Place(keeper, part.name, number)
        first = parts[0][1]
        recent = max((part.recent for _, part in parts), key=len)
        is_whole = sum(prod(extent.size) for extent in places) == first.total
        if is_whole and moment.step - len(recent) <= recorded:
            return Whole(moment, first.progress, places, recent)
    return None
