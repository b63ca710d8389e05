"""This module computes and checks the CRC-32 of a snapshot's arrays. It does not import torch.

Each block of an array has its own checksum, so reading a few rows does not check the whole shard.
"""

import zlib
from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

BLOCK_BYTES = 2**20


def block_checksums(array: NDArray[Any]) -> list[int]:
    data = _bytes_of(array).data
    return [zlib.crc32(data[at : at + BLOCK_BYTES]) for at in range(0, len(data), BLOCK_BYTES)]


def is_intact(array: NDArray[Any], checksums: Sequence[int], slices: tuple[slice, ...]) -> bool:
    """Checks the blocks that hold the rows of `array[slices]`."""
    data = _bytes_of(array)
    start, stop = 0, len(data)
    if slices and stop:
        first_row, end_row, _ = slices[0].indices(len(array))
        start, stop = first_row * array[0].nbytes, end_row * array[0].nbytes
    blocks = slice(start // BLOCK_BYTES, -(-stop // BLOCK_BYTES))
    found = block_checksums(data[blocks.start * BLOCK_BYTES : blocks.stop * BLOCK_BYTES])
    return found == list(checksums[blocks])


def _bytes_of(array: NDArray[Any]) -> NDArray[Any]:
    return array.reshape(-1).view("uint8")
