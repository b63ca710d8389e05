"""This module simulates a GPU's memory limit on the CPU, by counting the bytes of live tensors."""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, UntypedStorage
from torch.distributed.tensor import DTensor

from strategies.torch_internals import FakeTensor, TorchDispatchMode, tree_leaves


class VirtualGpuTracker(TorchDispatchMode):
    """This dispatch mode counts each storage that an operation creates, until it is freed.

    Tensors that existed before, such as offloaded state, count only if they are passed to `adopt`.
    """

    def __init__(self, cap: int) -> None:
        super().__init__()
        self._cap, self._live, self._peak = cap, 0, 0
        self._sizes: dict[int, int] = {}

    @contextmanager
    def counting(self) -> Iterator[None]:
        resize = UntypedStorage.resize_

        def counted_resize(storage: UntypedStorage, size: int) -> Any:
            if id(storage) in self._sizes:
                self._set_size(id(storage), size)
            return resize(storage, size)

        # FSDP2 frees and refills gathered weights by resizing, which the dispatcher does not see.
        with patch.object(UntypedStorage, "resize_", counted_resize), self:
            yield

    def adopt(self, tensors: Iterable[Tensor]) -> None:
        for storage in _storages(list(tensors)):
            self._count(storage)

    def take_peak(self) -> int:
        peak, self._peak = self._peak, self._live
        return peak

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # DTensor dispatches again, with its local tensors.
        result = func(*args, **kwargs or {})
        for storage in _storages(result):
            # Skip views of, and in-place writes to, storages that are not counted.
            if id(storage) in self._sizes or id(storage) not in map(id, _storages((args, kwargs))):
                self._count(storage)
        return result

    def _count(self, storage: UntypedStorage) -> None:
        if id(storage) not in self._sizes:
            weakref.finalize(storage, self._forget, id(storage))
        self._set_size(id(storage), storage.nbytes())

    def _set_size(self, key: int, size: int) -> None:
        growth = size - self._sizes.setdefault(key, 0)
        if growth > 0 and self._live + growth > self._cap:
            raise torch.OutOfMemoryError(
                f"Virtual GPU out of memory. Tried to allocate {growth / 2**20:.2f} MiB, with "
                f"{self._live / 2**20:.2f} MiB of {self._cap / 2**20:.2f} MiB in use."
            )
        self._sizes[key] = size
        self._live += growth
        self._peak = max(self._peak, self._live)

    def _forget(self, key: int) -> None:
        self._live -= self._sizes.pop(key)


def _storages(tree: Any) -> list[UntypedStorage]:
    leaves = [tree] if isinstance(tree, Tensor) else tree_leaves(tree)
    plain = (leaf for leaf in leaves if type(leaf) in (Tensor, torch.nn.Parameter, FakeTensor))
    return [tensor.untyped_storage() for tensor in plain if tensor.device.type == "cpu"]
