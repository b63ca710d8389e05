"""These functions find this machine's NVIDIA GPUs through NVML, without importing torch."""

import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import pynvml

from strategies import UserError

NO_DRIVER_ERRORS = pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED
MIN_BF16_CAPABILITY = 8
"""torch's test for bf16 is not used, because it counts emulation and so accepts a T4."""
PCI_DEVICES = Path("/sys/bus/pci/devices")
NVIDIA, AMD = "0x10de", "0x1002"
DISPLAY_CLASS, ACCELERATOR_CLASS = "0x03", "0x12"
INTEGRATED_BYTES = 4 * 2**30
"""AMD graphics with no more memory than this count as integrated graphics, and are ignored."""


class GpuInfo(NamedTuple):
    id: str
    """This is the GPU's index or UUID, as `CUDA_VISIBLE_DEVICES` takes it."""
    product: str
    memory_bytes: int
    bf16: bool


def local_gpus() -> list[GpuInfo]:
    """Returns the real GPUs that `CUDA_VISIBLE_DEVICES` lets this process use."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible in ("", "-1", "NoDevFiles"):
        return []
    try:
        pynvml.nvmlInit()
        all_ids = map(str, range(pynvml.nvmlDeviceGetCount()))
        gpus = list(map(_describe, visible.split(",") if visible else all_ids))
        pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        if error.value in NO_DRIVER_ERRORS:
            _raise_for_unusable_gpus()
            return []
        remedy = "Fix it, or set cluster.device=cpu."
        raise UserError(f"The NVIDIA driver does not work ({error}). {remedy}") from None
    return gpus


def machine_gpu_count() -> int:
    """Counts the NVIDIA GPUs of this machine or container, whatever `CUDA_VISIBLE_DEVICES` says."""
    pynvml.nvmlInit()
    try:
        return pynvml.nvmlDeviceGetCount()
    finally:
        pynvml.nvmlShutdown()


def _describe(gpu_id: str) -> GpuInfo:
    by_index, by_uuid = pynvml.nvmlDeviceGetHandleByIndex, pynvml.nvmlDeviceGetHandleByUUID
    gpu = by_index(int(gpu_id)) if gpu_id.isdigit() else by_uuid(gpu_id)
    card = pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(gpu) if "MIG" in gpu_id else gpu
    bf16 = pynvml.nvmlDeviceGetCudaComputeCapability(card)[0] >= MIN_BF16_CAPABILITY
    memory = pynvml.nvmlDeviceGetMemoryInfo(gpu).total
    return GpuInfo(gpu_id, pynvml.nvmlDeviceGetName(gpu), memory, bf16)


def _raise_for_unusable_gpus() -> None:
    """Raises a `UserError` if the PCI bus has an NVIDIA GPU with no driver, or an AMD GPU."""
    remedy = "To train on the CPU with virtual GPUs, set cluster.device=cpu."
    for device in sorted(PCI_DEVICES.glob("*")):
        vendor, kind = read_sysfs(device / "vendor"), read_sysfs(device / "class")[:4]
        where = f"PCI {device.name}, device {read_sysfs(device / 'device')}"
        if vendor == NVIDIA and kind == DISPLAY_CLASS:
            raise UserError(
                f"This machine has an NVIDIA GPU ({where}), but its driver is not loaded or "
                f"libnvidia-ml.so.1 is missing. Install the driver, or start the container with "
                f"--gpus all. {remedy}"
            )
        memory = int(read_sysfs(device / "mem_info_vram_total") or 0)
        if vendor == AMD and (kind == ACCELERATOR_CLASS or memory > INTEGRATED_BYTES):
            problem = f"This machine has an AMD GPU ({where}), and only NVIDIA GPUs are supported."
            raise UserError(f"{problem} {remedy}")


def read_sysfs(file: Path) -> str:
    with suppress(OSError):
        return file.read_text().strip()
    return ""
