"""How much memory a step takes on this rank's GPU, real or virtual."""

import ctypes
from typing import Protocol

import torch


class Meter(Protocol):
    def sample(self) -> None:
        """Called where the use of memory may be at its highest."""

    def take_peak(self) -> int:
        """The most bytes in use since the last call."""


def meter_for(device: torch.device) -> Meter:
    return CudaMeter(device) if device.type == "cuda" else HeapMeter()


class CudaMeter:
    def __init__(self, device: torch.device) -> None:
        self._device = device

    def sample(self) -> None:
        """The allocator keeps the peak itself."""

    def take_peak(self) -> int:
        peak = torch.cuda.max_memory_allocated(self._device)
        torch.cuda.reset_peak_memory_stats(self._device)
        return peak


class _MallInfo(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_size_t)
        for name in (
            *("arena", "ordblks", "smblks", "hblks", "hblkhd"),
            *("usmblks", "fsmblks", "uordblks", "fordblks", "keepcost"),
        )
    )


class HeapMeter:
    """For a virtual GPU: how far the C heap has grown. It reads 0 before glibc 2.33."""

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
