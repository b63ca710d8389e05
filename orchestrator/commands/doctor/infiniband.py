"""This module reads the state of a node's RDMA adapters, and says why NCCL does not use them."""

import ctypes
import os
from pathlib import Path
from typing import NamedTuple

from orchestrator.cluster.nodes.gpus import read_sysfs

MIN_BYTES_SENT = 2**20
"""The link probe sends far more than this, and a subnet manager sends far less."""


class Port(NamedTuple):
    adapter: str
    is_active: bool
    is_infiniband: bool
    """If this is False, the port is Ethernet (RoCE) or EFA, and may not be meant for RDMA."""
    bytes_sent: int | None
    """This is None where the driver has no such counter."""


class RdmaState(NamedTuple):
    ports: list[Port]
    has_libibverbs: bool
    has_device_files: bool
    disabled_by: str | None
    """This is the environment variable that tells NCCL to use sockets, if one does."""


def read_rdma_state(_grid: object, root: Path = Path("/")) -> RdmaState:
    ports = []
    for folder in sorted(root.glob("sys/class/infiniband/*/ports/*")):
        words = read_sysfs(folder / "counters/port_xmit_data")  # The counter is in 4-byte words.
        is_active = "ACTIVE" in read_sysfs(folder / "state")
        is_infiniband = read_sysfs(folder / "link_layer") == "InfiniBand"
        sent = 4 * int(words) if words.isdigit() else None
        ports.append(Port(folder.parents[1].name, is_active, is_infiniband, sent))
    settings = {"NCCL_IB_DISABLE": "1", "NCCL_NET": "Socket"}
    disabling = (f"{k}={v}" for k, v in settings.items() if os.getenv(k, "").lower() == v.lower())
    has_device_files = any(root.glob("dev/infiniband/uverbs*"))
    return RdmaState(ports, _can_load_libibverbs(), has_device_files, next(disabling, None))


def why_unused(before: RdmaState, after: RdmaState | None) -> tuple[str, str] | None:
    """Returns the reason and the remedy if the node has adapters that NCCL does not use."""
    if not before.ports:
        return None
    if not any(port.is_active for port in before.ports):
        return "no port is active", "Check the cables and the subnet manager with `ibstat`."
    if before.disabled_by:
        return f"{before.disabled_by} is set", "Unset it where Ray is started on that node."
    if not before.has_libibverbs:
        remedy = "Install rdma-core in the image (libibverbs1 and ibverbs-providers on Debian)."
        return "libibverbs is not installed", remedy
    if not before.has_device_files:
        remedy = "Give the container /dev/infiniband and the capability IPC_LOCK."
        return "/dev/infiniband has no devices", remedy
    # `after` was read once the link probe had crossed the network. It is None if the probe failed.
    sent = _bytes_sent(before), _bytes_sent(after) if after else None
    if sent[0] is not None and sent[1] is not None and sent[1] - sent[0] < MIN_BYTES_SENT:
        remedy = (
            "Check that ibverbs-providers is installed, that `ibv_devinfo` lists the adapters and "
            "that NCCL_IB_HCA names them. NCCL_DEBUG=INFO shows which network NCCL chooses."
        )
        return "the probe's traffic did not pass through them", remedy
    return None


def _bytes_sent(state: RdmaState) -> int | None:
    counters = [port.bytes_sent for port in state.ports if port.is_active]
    return None if None in counters else sum(filter(None, counters))


def _can_load_libibverbs() -> bool:
    """Loads the library as NCCL does. NCCL silently falls back to sockets if that fails."""
    try:
        ctypes.CDLL("libibverbs.so.1")
    except OSError:
        return False
    return True
