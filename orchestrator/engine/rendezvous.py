"""Joining the other ranks: over NCCL on real GPUs, and over gloo on virtual ones."""

import socket

import torch
import torch.distributed as dist

from strategies import Layout
from strategies.grid import TIMEOUT, Grid


def join(
    layout: Layout,
    rank: int,
    device: torch.device,
    address: tuple[str, int],
    listener: socket.socket | None,
) -> Grid:
    """Rank 0 brings the socket that listens at `address`; torch's own would listen everywhere."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
    store = dist.TCPStore(
        *address,
        world_size=layout.gpus,
        is_master=rank == 0,
        timeout=TIMEOUT,
        master_listen_fd=listener.detach() if listener else None,
    )
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(
        backend, store=store, rank=rank, world_size=layout.gpus, timeout=TIMEOUT
    )
    return Grid.form(layout, device)
