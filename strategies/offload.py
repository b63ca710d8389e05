"""Where a rank keeps its shards of the master weights, the gradients and Adam's moments."""

import ctypes
import mmap
import os
import tempfile
from pathlib import Path

import torch
from torch import Tensor

from strategies.errors import UserError
from strategies.layout import Offload

FP32 = torch.float32


class Store:
    """On the GPU itself."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def allocate(self, count: int, dtype: torch.dtype = FP32, *, travels: bool = True) -> Tensor:
        """That many zeros. What `travels` is copied to or from the GPU in every step."""
        return torch.zeros(count, dtype=dtype, device=self.device)

    def release(self, *tensors: Tensor) -> None:
        """Says that these will not be touched for a while. Their values stay."""


class HostStore(Store):
    def allocate(self, count: int, dtype: torch.dtype = FP32, *, travels: bool = True) -> Tensor:
        return torch.zeros(count, dtype=dtype, pin_memory=travels and self.device.type == "cuda")


class DiskStore(Store):
    """In mapped files. A tensor's pages are in memory only from its use until its release."""

    def __init__(self, device: torch.device, folder: Path) -> None:
        super().__init__(device)
        self._folder = folder
        self._madvise = ctypes.CDLL(None).madvise
        self._madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int

    def allocate(self, count: int, dtype: torch.dtype = FP32, *, travels: bool = True) -> Tensor:
        size = dtype.itemsize * max(count, 1)
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            # The file has no name, so it goes with the process, however that ends.
            with tempfile.TemporaryFile(dir=self._folder) as file:
                # Reserved now: a write to a mapped file on a full disk would kill the process.
                os.posix_fallocate(file.fileno(), 0, size)
                path = f"/proc/self/fd/{file.fileno()}"
                return torch.from_file(path, shared=True, size=max(count, 1), dtype=dtype)[:count]
        except OSError as error:
            raise UserError(
                f"Cannot offload to {self._folder}: {error.strerror}. Disk offload takes 16 bytes "
                "for each parameter. Make room or set strategy.offload_dir, and resume."
            ) from None

    def release(self, *tensors: Tensor) -> None:
        for tensor in tensors:
            storage = tensor.untyped_storage()
            self._madvise(storage.data_ptr(), storage.nbytes(), mmap.MADV_DONTNEED)


def store_for(offload: Offload, device: torch.device, folder: Path) -> Store:
    if offload == "disk":
        return DiskStore(device, folder)
    return HostStore(device) if offload == "cpu" else Store(device)
