"""These functions configure NCCL, gloo, the allocator and threads, without importing torch."""

import os
import re
from contextlib import suppress
from pathlib import Path

import psutil

NCCL_SETTINGS = {
    # Otherwise torch's NCCL watchdog ends the process when a peer is lost.
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    # Otherwise the watchdog ends the process on a CUDA error, before the rank can report it.
    "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
    # Otherwise the watchdog blocks the group for a minute after any error, to write a dump.
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "0",
}


def configure_nccl() -> None:
    """Makes NCCL's communicators safe to abort in a process that goes on afterwards."""
    os.environ.update(NCCL_SETTINGS)
    _set_nccl_default("NCCL_NVLS_ENABLE", "0")  # NVSwitch multicast does not survive an abort.


def use_interface_of(ip: str) -> None:
    """Points gloo and NCCL at the interface with this address, unless the user chose one."""
    for name, addresses in psutil.net_if_addrs().items():
        if any(entry.address == ip for entry in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
            # Without the equals sign, NCCL takes the name as a prefix: eth1 would match eth10.
            _set_nccl_default("NCCL_SOCKET_IFNAME", f"={name}")


def configure_allocator() -> None:
    """Lets the CUDA allocator grow its segments, so that changing shapes do not fragment it."""
    if not os.environ.keys() & {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"}:
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"


def cpu_threads(cores: int, gpus: int) -> int:
    """Returns the number of CPU threads for one worker on a machine with so many cores and GPUs."""
    # Ray sets this variable to 1 if the user has not set it, so only a higher value is the user's.
    chosen = os.environ.get("OMP_NUM_THREADS", "")
    if chosen.isdigit() and int(chosen) > 1:
        return int(chosen)
    return max(cores // max(gpus, 1), 1)


def _set_nccl_default(name: str, value: str) -> None:
    """Sets a variable, unless the user has set it in the environment or in NCCL's config files."""
    user_file = os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf")  # noqa: PTH111
    for file in (user_file, "/etc/nccl.conf"):
        with suppress(OSError):
            if re.search(f"^{name}=", Path(file).read_text(errors="replace"), re.MULTILINE):
                return
    os.environ.setdefault(name, value)
