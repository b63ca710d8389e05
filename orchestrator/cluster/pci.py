"""Finds GPUs on the PCI bus that cannot be trained on, for a machine where NVML finds none."""

from contextlib import suppress
from pathlib import Path

from strategies import UserError

DEVICES = Path("/sys/bus/pci/devices")
NVIDIA, AMD = "0x10de", "0x1002"
DISPLAY_CLASS, ACCELERATOR_CLASS = "0x03", "0x12"
INTEGRATED_BYTES = 4 * 2**30
"""AMD graphics with no more memory than this are taken to be part of a CPU or a server's board."""


def refuse_unusable_gpus() -> None:
    """Raises a `UserError` that names the first such GPU, if there is one."""
    remedy = "To train on the CPU with virtual GPUs, set cluster.device=cpu."
    for device in sorted(DEVICES.glob("*")):
        vendor, kind = _read(device / "vendor"), _read(device / "class")[:4]
        where = f"PCI {device.name}, device {_read(device / 'device')}"
        if vendor == NVIDIA and kind == DISPLAY_CLASS:
            raise UserError(
                f"This machine has an NVIDIA GPU ({where}), but its driver is not loaded or "
                f"libnvidia-ml.so.1 is missing. Install the driver, or start the container with "
                f"--gpus all. {remedy}"
            )
        memory = int(_read(device / "mem_info_vram_total") or 0)
        if vendor == AMD and (kind == ACCELERATOR_CLASS or memory > INTEGRATED_BYTES):
            raise UserError(
                f"This machine has an AMD GPU ({where}), and only NVIDIA GPUs are supported. "
                f"{remedy}"
            )


def _read(file: Path) -> str:
    with suppress(OSError):
        return file.read_text().strip()
    return ""
