"""How much memory a step takes on this rank's GPU, real or virtual."""

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from orchestrator.engine.live_bytes import LiveBytes

LIBRARY_HEADROOM_BYTES = 2**30
"""torch's cache leaves this much free for NCCL's buffers, cuBLAS's handles and CUDA's kernels."""


class Meter(ABC):
    def adopt(self, tensors: Iterable[Tensor]) -> None:
        """Says that these, made outside `counting`, are on the GPU."""
        return

    def counting(self) -> AbstractContextManager[None]:
        """Around work that happens on the GPU."""
        return nullcontext()

    def sample(self) -> None:
        """Called where the use of memory may be at its highest."""
        return

    @abstractmethod
    def take_peak(self) -> int:
        """The most bytes in use since the last call."""


def meter_for(device: torch.device, cap_gib: float | None) -> Meter:
    """Past the cap, an allocation raises `torch.OutOfMemoryError`. Only a cap slows the step."""
    cap = int(cap_gib * 2**30) if cap_gib else None
    if device.type == "cuda":
        return CudaMeter(device, cap)
    return HeapMeter() if cap is None else CappedMeter(cap)


def allocator_limit(available: int, cap: int | None) -> int:
    """Returns the bytes that torch's allocator may take of those that nothing else has taken."""
    limit = available - min(LIBRARY_HEADROOM_BYTES, available // 10)
    return min(limit, cap or limit)


class CudaMeter(Meter):
    def __init__(self, device: torch.device, cap: int | None) -> None:
        self._device = device
        free, total = torch.cuda.mem_get_info(device)
        limit = allocator_limit(free + torch.cuda.memory_reserved(device), cap)
        torch.cuda.set_per_process_memory_fraction(min(limit / total, 1.0), device)

    def take_peak(self) -> int:
        peak = torch.cuda.max_memory_allocated(self._device)
        torch.cuda.reset_peak_memory_stats(self._device)
        return peak


class CappedMeter(LiveBytes, Meter):
    """For a virtual GPU with a cap: an exact count."""


class _MallInfo(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_size_t)
        for name in (
            *("arena", "ordblks", "smblks", "hblks", "hblkhd"),
            *("usmblks", "fsmblks", "uordblks", "fordblks", "keepcost"),
        )
    )


class HeapMeter(Meter):
    """For a virtual GPU without one: how far the C heap has grown. 0 before glibc 2.33."""

    def __init__(self) -> None:
        self._mallinfo = getattr(ctypes.CDLL(None), "mallinfo2", lambda: _MallInfo())
        self._mallinfo.restype = _MallInfo  # type: ignore[union-attr]
        self._start, self._peak = self._in_use(), 0

    def _in_use(self) -> int:
        info = self._mallinfo()
        return info.uordblks + info.hblkhd

    def sample(self) -> None:
        self._peak = max(self._peak, self._in_use() - self._start)

    def take_peak(self) -> int:
        self.sample()
        peak, self._peak = self._peak, 0
        return peak
