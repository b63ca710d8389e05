"""A box of a named global tensor, and whatever can fill one."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

Slices = tuple[slice, ...]
MODEL = "model."
"""The model's tensors are named by this and the module's own name for them."""


@dataclass(frozen=True)
class Box:
    name: str
    shape: tuple[int, ...]
    """Of the global tensor."""
    offset: tuple[int, ...]
    data: Tensor
    """A view of the holder's own memory: filling the box fills that."""

    @classmethod
    def whole(cls, name: str, data: Tensor) -> "Box":
        return cls(name, tuple(data.shape), (0,) * data.ndim, data)

    @property
    def slices(self) -> Slices:
        """Selects this box from the global tensor."""
        return tuple(slice(o, o + n) for o, n in zip(self.offset, self.data.shape, strict=True))

    def overlap(self, offset: Sequence[int], size: Sequence[int]) -> tuple[Slices, Slices] | None:
        """What this box and another have in common: as a slice of this one, and of the other."""
        here, there = [], []
        for mine, start, length in zip(self.slices, offset, size, strict=True):
            low, high = max(mine.start, start), min(mine.stop, start + length)
            if low >= high:
                return None
            here.append(slice(low - mine.start, high - mine.start))
            there.append(slice(low - start, high - start))
        return tuple(here), tuple(there)

    def in_parts(self, most_bytes: int) -> Iterator["Box"]:
        """Cut along dimension 0, so that whoever copies it needs little memory."""
        if self.data.nbytes <= most_bytes:
            yield self
            return
        rows = max(most_bytes // self.data[0].nbytes, 1)
        for start in range(0, len(self.data), rows):
            yield self.rows(start, start + rows)

    def rows(self, start: int, stop: int) -> "Box":
        """Returns a view of this range of the box's dimension 0."""
        offset = (self.offset[0] + start, *self.offset[1:])
        return Box(self.name, self.shape, offset, self.data[start:stop])


class Source(Protocol):
    def fill(self, box: Box) -> None: ...
