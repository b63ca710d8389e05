"""This module hands what a rank has recorded to its home rank, which compares it."""

import pickle
from typing import TypeVar

import torch

from orchestrator.engine.guards.compare import Gather, home_ranks
from strategies.grid import ParallelDims

GATHERED_BYTES = 2**24  # One all-gather takes this much of a GPU's memory, at any number of ranks.
Value = TypeVar("Value")


def send_home(value: Value, shift: int, grid: ParallelDims, gather: Gather) -> Value:
    """Returns the value of the rank that does this rank's work under the shift.

    It uses all-gathers, because a send would make NCCL open new connections, which take memory.
    """
    if not shift:
        return value
    data, source = pickle.dumps(value), home_ranks(grid.layout, shift).index(grid.rank)
    (sizes,) = gather(len(data))
    padded = torch.frombuffer(bytearray(data.ljust(round(max(sizes)))), dtype=torch.uint8)
    received = b"".join(
        grid["world"].all_gather(piece[None].to(grid.device))[source].cpu().numpy().tobytes()
        for piece in padded.split(GATHERED_BYTES // grid.layout.gpus)
    )
    gather(0)  # This raises if the collectives were aborted, and so returned garbage.
    return pickle.loads(received)  # It ignores the padding.
