"""This module reads the files of versions 1 and 2, which are plain arrays without checksums.

Damage shows only as a value that is impossible or improbable. A false alarm costs time, but changes
no token: the cache is built again under the same rules, into files that have checksums.
"""

import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from orchestrator.data.tokens.blocks import DamagedCache
from strategies import IGNORE_INDEX

INDEX_ARRAYS = ("spans", "bounds", "held_out_spans", "held_out_bounds")
ZERO_RUN = 16  # This many tokens in a row whose id and label are 0 count as damage.
MAX_VALUE = 2**24  # No vocabulary is this large, and no sequence is this long.
ITEMS_VERIFIED_AT_ONCE = 2**20


def is_in(folder: Path) -> bool:
    """Returns whether the folder holds files in the format of version 1 or 2."""
    return any((folder / f"{name}.npy").exists() for name in INDEX_ARRAYS)


def read_metadata(file: Path) -> dict[str, Any]:
    if not (file.exists() or file.with_name("held_out_spans.npy").exists()):
        return {}  # Version 1 has neither file.
    try:
        found = json.loads(file.read_bytes())
        if isinstance(found["counts"]["tokens"] + sum(found["groups"]), int):
            return found
    except OSError as error:
        raise DamagedCache.unreadable(file, error) from None
    except (ValueError, TypeError, KeyError):
        pass
    raise DamagedCache(file, "is not valid")


class Array:
    """This class has the methods of `BlockArray`. `is_valid` is a test for consecutive items."""

    def __init__(self, path: Path, is_valid: Callable[[NDArray[Any]], Any]) -> None:
        self.path, self._is_valid = path, is_valid
        try:
            mapped = np.load(path, "r") if path.suffix else np.memmap(path, ("<i4", (2,)), "r")
        except OSError as error:
            raise DamagedCache.unreadable(path, error) from None
        except Exception:  # numpy has many kinds of error for a damaged header.
            raise DamagedCache(path, "is truncated or damaged") from None
        self.items = np.asarray(mapped)
        self.size = self.items.nbytes

    def __len__(self) -> int:
        return len(self.items)

    def read(self, spans: Iterable[Iterable[int]]) -> NDArray[Any]:
        """Also tests the neighbours of each span, in case it holds only the edge of some damage."""
        parts, surroundings = [], []
        for start, length in spans:
            parts.append(self.items[start : start + length])
            surroundings.append(self.items[max(start - ZERO_RUN, 0) : start + length + ZERO_RUN])
            if len(parts[-1]) != length:
                raise DamagedCache(self.path, "has fewer items than the index names")
        self._check(np.concatenate(surroundings))
        return np.concatenate(parts)

    def verify(self, advance: Callable[[int], None]) -> None:
        for start in range(0, len(self), ITEMS_VERIFIED_AT_ONCE):
            self._check(items := self.items[start : start + ITEMS_VERIFIED_AT_ONCE + ZERO_RUN])
            advance(items.nbytes)

    def _check(self, items: NDArray[Any]) -> None:
        if not self._is_valid(items):
            raise DamagedCache(self.path, "holds zeros or other values that look like damage")


def open_arrays(folder: Path, metadata: dict[str, Any]) -> dict[str, Array]:
    """Opens the arrays, and checks that their lengths agree with each other and the metadata."""
    arrays = {"tokens": Array(folder / "tokens", _are_tokens)}
    for prefix in ("", "held_out_") if "groups" in metadata else ("",):
        spans = arrays[f"{prefix}spans"] = Array(folder / f"{prefix}spans.npy", _are_spans)
        bounds = arrays[f"{prefix}bounds"] = Array(folder / f"{prefix}bounds.npy", _are_bounds)
        if bounds.items[0] != 0 or bounds.items[-1] != len(spans):
            raise DamagedCache(bounds.path, f"does not match {spans.path.name}")
    if "groups" in metadata:
        recorded = metadata["counts"]["tokens"], sum(metadata["groups"]) + 1
        if recorded != (len(arrays["tokens"]), len(arrays["bounds"])):
            raise DamagedCache(folder / "tokens", "does not have the size that about.json gives")
    return arrays


def _are_tokens(items: NDArray[np.int32]) -> bool:
    zeros = np.flatnonzero(items.view("<i8") == 0)
    has_run = (zeros[ZERO_RUN - 1 :] - zeros[: 1 - ZERO_RUN] == ZERO_RUN - 1).any()
    is_in_range = items[:, 0].min() >= 0 and items.min() >= IGNORE_INDEX and items.max() < MAX_VALUE
    return bool(is_in_range and not has_run)


def _are_spans(items: NDArray[np.int64]) -> bool:
    return bool(items.min() >= 0 and items[:, 1].min() > 0 and items[:, 1].max() < MAX_VALUE)


def _are_bounds(items: NDArray[np.int64]) -> bool:
    steps = np.diff(items)
    return bool(((steps > 0) & (steps < MAX_VALUE)).all())
