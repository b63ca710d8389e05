"""Joining the other ranks: over NCCL on real GPUs, and over gloo on virtual ones."""

import socket

import torch
import torch.distributed as dist

from strategies import Layout
from strategies.grid import TIMEOUT, Grid

Address = str | tuple[str, int]
"""A file, for ranks on one machine, or the host and port of rank 0."""


def join(
    layout: Layout,
    rank: int,
    device: torch.device,
    address: Address,
    listener: socket.socket | None = None,
) -> Grid:
    """For a port, rank 0 brings the socket that listens. torch's own would listen everywhere."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
    store: dist.Store
    if isinstance(address, str):
        store = dist.FileStore(address, layout.gpus)
    else:
        descriptor = listener.detach() if listener else None
        store = dist.TCPStore(
            *address, layout.gpus, rank == 0, TIMEOUT, master_listen_fd=descriptor
        )
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(
        backend, store=store, rank=rank, world_size=layout.gpus, timeout=TIMEOUT
    )
    return Grid.form(layout, device)
