"""The rows of step N, as a function of the seed and N. There is no loader state."""

from collections.abc import Iterator, Sequence
from fractions import Fraction
from hashlib import blake2b
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from orchestrator.data.cache import about
from orchestrator.data.index import HELD_OUT
from strategies import IGNORED


class Row(NamedTuple):
    """One sequence, without padding. Positions restart at each document."""

    ids: NDArray[np.int32]
    positions: NDArray[np.int32]
    labels: NDArray[np.int32]
    """Shifted: what follows each token. The last token of a document has no target."""

    @property
    def targets(self) -> int:
        return int((self.labels != IGNORED).sum())


def document_lengths(rows: Sequence[Row]) -> NDArray[np.int64]:
    positions = np.concatenate([row.positions for row in rows])
    return np.diff(np.flatnonzero(positions == 0), append=len(positions))


class Sequences:
    """A token cache, opened for reading."""

    def __init__(
        self, folder: Path, weights: Sequence[float] | None = None, *, held_out: bool = False
    ) -> None:
        prefix = HELD_OUT * held_out
        self._tokens = np.memmap(folder / "tokens", dtype="<i4", mode="r").reshape(-1, 2)
        self._spans = np.load(folder / f"{prefix}spans.npy", mmap_mode="r")
        self._bounds = np.load(folder / f"{prefix}bounds.npy", mmap_mode="r")
        self._sizes: list[int] = about(folder)["groups"] if weights else [len(self)]
        self._starts = [0, *accumulate(self._sizes)]
        exact = [Fraction(str(weight)) for weight in weights or [1]]
        self._shares = [weight / sum(exact[n:]) for n, weight in enumerate(exact)]

    def __len__(self) -> int:
        return len(self._bounds) - 1

    @property
    def tokens(self) -> int:
        return int(self._spans[:, 1].sum())

    @property
    def is_packed(self) -> bool:
        """Whether any sequence holds several documents."""
        return len(self._spans) > len(self)

    @property
    def has_a_target(self) -> bool:
        return any(row.targets for (row,) in self.in_order(1))

    def in_order(self, size: int) -> Iterator[list[Row]]:
        for start in range(0, len(self), size):
            yield [self[number] for number in range(start, min(start + size, len(self)))]

    def __getitem__(self, number: int) -> Row:
        spans = self._spans[self._bounds[number] : self._bounds[number + 1]]
        ids, labels = np.concatenate([self._tokens[start : start + n] for start, n in spans]).T
        positions = np.concatenate([np.arange(n, dtype=np.int32) for _, n in spans])
        return Row(ids, positions, np.roll(np.where(positions == 0, IGNORED, labels), -1))

    def batch(self, step: int, size: int, seed: int) -> list[Row]:
        """Steps count from 1. They take the shuffled epochs end to end, so one may span two."""
        return [self[self._drawn(count, seed)] for count in range((step - 1) * size, step * size)]

    def _drawn(self, count: int, seed: int) -> int:
        """Each path of a mixture takes, evenly, its share of the draws that earlier ones leave."""
        for group, share in enumerate(self._shares):
            earlier = int(count * share)
            if int((count + 1) * share) > earlier:
                epoch, place = divmod(earlier, self._sizes[group])
                key = f"{seed} {epoch}" + f" {group}" * bool(group)
                return self._starts[group] + shuffled(place, self._sizes[group], key)
            count -= earlier
        raise AssertionError("the last share is all that is left")


def shuffled(place: int, count: int, key: str) -> int:
    """Entry `place` of a permutation of `range(count)`, found without making the rest.

    A Feistel network permutes a range of 4^k numbers, and is applied until the result is below
    `count`. Unlike a library's generator, it cannot change under a run that is resumed.
    """
    bits = (count.bit_length() + 1) // 2
    mask = (1 << bits) - 1
    while True:
        left, right = place >> bits, place & mask
        for turn in range(6):
            noise = blake2b(f"{key} {turn} {right}".encode(), digest_size=8).digest()
            left, right = right, left ^ (int.from_bytes(noise) & mask)
        place = left << bits | right
        if place < count:
            return place
