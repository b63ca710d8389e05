"""Copies a rank's state to host memory for snapshots and checkpoints, while training goes on.

`torch.distributed.checkpoint.staging.DefaultStager` does not fit here. It copies whole storages,
where a rank saves only some rows of a tensor. It pins memory during the first copy, and it offers
no event, so the next update would have to wait on the host.
"""

import logging
import mmap
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from orchestrator.state.boxes import Box
from orchestrator.state.snapshot import in_batches

ALIGNMENT = 64
Staged = Callable[[], list[Box]]
"""Waits until a copy has arrived, and returns its boxes. Any thread may call it."""


class HostCopy:
    """Host memory with the shapes of some boxes. It is allocated once, in the background."""

    def __init__(self, batches: list[Future[list[Box]]]) -> None:
        self._batches = batches

    def is_ready(self) -> bool:
        return all(batch.done() for batch in self._batches)

    def boxes(self) -> list[Box]:
        """Waits until the memory is allocated."""
        return [box for batch in self._batches for box in batch.result()]

    def cancel(self) -> None:
        """Stops allocating."""
        for batch in self._batches:
            batch.cancel()


class HostStager:
    """Copies state from the GPU on a side stream. State on the host is copied before it returns."""

    def __init__(self, device: torch.device, *, offloaded: bool) -> None:
        self.is_async = device.type == "cuda" and not offloaded
        self._device, self._pins = device, self.is_async
        self._runtime: Any = torch.get_device_module(device)
        self._stream = self._runtime.Stream()
        self._copied: Any = None
        self._allocator = ThreadPoolExecutor(1, "allocate-staging")

    def allocate(self, boxes: Iterable[Box]) -> HostCopy:
        """Returns at once. The thread that allocates holds no reference to the GPU's memory."""
        shapes = (replace(box, data=box.data.to("meta")) for box in boxes)
        allocate = partial(_allocate_like, pinned_for=self._device if self._pins else None)
        return HostCopy([self._allocator.submit(allocate, batch) for batch in in_batches(shapes)])

    def stage(self, state: Iterable[Box], into: HostCopy, buffers: Iterable[Box] = ()) -> Staged:
        """Starts a copy of `state` and `buffers` as they are after the work queued so far.

        Only the optimizer changes `state`, and it must call `wait_before_update` first. A forward
        pass may change the model's `buffers`, so they are copied on the compute stream.
        """
        copies = into.boxes()
        others = [replace(b, data=b.data.to("cpu", non_blocking=True, copy=True)) for b in buffers]
        self._stream.wait_stream(self._runtime.current_stream())
        with self._runtime.stream(self._stream):
            for box, copy in zip(state, copies, strict=True):
                copy.data.copy_(box.data, non_blocking=True)
        # A thread that waits for a blocking event sleeps, and would otherwise spin.
        self._copied = self._runtime.Event(**({"blocking": True} if self._pins else {}))
        self._copied.record(self._stream)
        return partial(_after, self._copied, self._device, copies + others)

    def wait_before_update(self) -> None:
        """Makes the compute stream wait for the copies in flight. The host does not wait."""
        if self._copied is not None:
            self._copied.wait()
            self._copied = None

    def in_turn(self, batches: Sequence[list[Box]]) -> Iterator[list[Box]]:
        """Yields each batch on the host, through one buffer that the next batch overwrites."""
        if not self.is_async:
            yield from batches
            return
        size = max((_offsets(batch)[-1] for batch in batches), default=0)
        memory = _host_bytes(size, self._device if self._pins else None)
        for batch in batches:
            copies = _views_like(batch, memory)
            for box, copy in zip(batch, copies, strict=True):
                copy.data.copy_(box.data)
            yield copies


def _after(event: Any, device: torch.device, boxes: list[Box]) -> list[Box]:
    torch.get_device_module(device).set_device(device)  # A new thread starts on GPU 0.
    event.synchronize()
    return boxes


def _offsets(boxes: list[Box]) -> list[int]:
    """Returns where each box starts in one buffer, and then the buffer's size."""
    sizes = (-(-box.data.nbytes // ALIGNMENT) * ALIGNMENT for box in boxes)
    return list(accumulate(sizes, initial=0))


def _views_like(boxes: list[Box], memory: Tensor) -> list[Box]:
    views = []
    for box, start in zip(boxes, _offsets(boxes), strict=False):
        data = memory[start : start + box.data.nbytes].view(box.data.dtype).view(box.data.shape)
        views.append(replace(box, data=data))
    return views


def _allocate_like(boxes: list[Box], pinned_for: torch.device | None) -> list[Box]:
    return _views_like(boxes, _host_bytes(_offsets(boxes)[-1], pinned_for))


def _host_bytes(size: int, pinned_for: torch.device | None) -> Tensor:
    """Allocates host memory, and pins it if a GPU is given.

    `pin_memory=True` would round the size up to a power of two, and fault the pages in inside the
    CUDA driver. Registering pages that are already there takes a tenth of the time in the driver.
    """
    if pinned_for is None or not size:
        return torch.empty(size, dtype=torch.uint8)
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    array = np.frombuffer(pages, np.uint8)
    array.fill(0)
    address = array.ctypes.data
    # A failure stays behind as the last CUDA error of its thread, which a later kernel launch
    # there would raise. So the call gets a thread of its own.
    with ThreadPoolExecutor(1, initializer=torch.cuda.set_device, initargs=(pinned_for,)) as pool:
        error = int(pool.submit(torch.cuda.cudart().cudaHostRegister, address, size, 0).result())
    if error:
        logging.getLogger(__name__).warning(
            "CUDA error %d while pinning host memory. Snapshots will stall the step.", error
        )
    else:
        unpin = threading.Thread(target=_unpin, args=(address, pinned_for, pages), daemon=True)
        weakref.finalize(array, unpin.start).atexit = False
    return torch.from_numpy(array)


def _unpin(address: int, device: torch.device, _pages: mmap.mmap) -> None:
    """Runs on a thread, so that no recovery waits for it. The pages are freed when it returns."""
    torch.cuda.set_device(device)
    torch.cuda.cudart().cudaHostUnregister(address)
