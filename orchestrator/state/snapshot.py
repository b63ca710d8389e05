"""Boxes to arrays in host memory, and back into the boxes of any other layout."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from numpy.typing import NDArray

from orchestrator.state.boxes import Box, Slices
from orchestrator.state.ledger import Extent, Place, Whole

BATCH_BYTES = 256 * 2**20
"""That are on their way at a time."""
Wanted = list[tuple[Place, Slices]]
Fetch = Callable[[Wanted], list[NDArray[Any]]]
"""Gives these slices of the boxes in these places, in order."""


def extent_of(box: Box) -> Extent:
    dtype = str(box.data.dtype).removeprefix("torch.")
    return Extent(box.name, box.shape, box.offset, tuple(box.data.shape), dtype)


def array_of(box: Box) -> NDArray[Any]:
    """Returns the box's numbers. The array may be a view, so whoever keeps it must copy it.

    NumPy has no bf16 or fp8, so small floats travel as integers with the same bits.
    """
    data = box.data.detach().cpu().contiguous()
    if data.is_floating_point() and data.itemsize < 4:
        data = data.view(torch.int16 if data.itemsize == 2 else torch.int8)
    return data.numpy()


def _tensor_of(array: NDArray[Any], extent: Extent) -> torch.Tensor:
    return torch.tensor(array).view(getattr(torch, extent.dtype))


def in_batches(boxes: Iterable[Box]) -> Iterator[list[Box]]:
    batch: list[Box] = []
    size = 0
    for box in boxes:
        if batch and size + box.data.nbytes > BATCH_BYTES:
            yield batch
            batch, size = [], 0
        batch.append(box)
        size += box.data.nbytes
    if batch:
        yield batch


class Snapshot:
    """A whole state in other processes' memory."""

    def __init__(self, whole: Whole, fetch: Fetch) -> None:
        self.progress, self._whole, self._fetch = whole.progress, whole, fetch
        self._by_name: dict[str, list[Extent]] = defaultdict(list)
        for extent in whole.places:
            self._by_name[extent.name].append(extent)

    def fill_all(self, boxes: Iterable[Box]) -> None:
        for batch in in_batches(boxes):
            targets, wanted = [], []
            for box in batch:
                for extent in self._by_name[box.name]:
                    if common := box.overlap(extent.offset, extent.size):
                        targets.append((box.data[common[0]], extent))
                        wanted.append((self._whole.places[extent], common[1]))
            assert sum(t.numel() for t, _ in targets) == sum(box.data.numel() for box in batch)
            for (target, extent), array in zip(targets, self._fetch(wanted), strict=True):
                target.copy_(_tensor_of(array, extent))

    def boxes(self) -> Iterator[Box]:
        """Each once, and one at a time."""
        for extent, place in self._whole.places.items():
            (array,) = self._fetch([(place, ())])
            yield Box(extent.name, extent.shape, extent.offset, _tensor_of(array, extent))
