"""This module seeds dropout. Seeds are derived from the step, so they are never saved."""

import zlib

import torch

from strategies import hooks
from strategies.grid import Group

RANK_BITS = 10  # This many low bits of a seed tell the ranks of a TP group apart.


def reseed(device: torch.device, shared_seed: int, rank_offset: int = 0) -> None:
    seed = shared_seed << RANK_BITS | rank_offset
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)


@hooks.uncompiled
def next_masks(device: torch.device, group: Group, *, differ: bool) -> None:
    """Advances to the next seed, which with `differ` is different on each rank of the group."""
    # Gradient checkpointing restores the current seed, so a recompute gets the same masks.
    shared_seed = torch.default_generator.initial_seed() >> RANK_BITS
    shared_seed = zlib.crc32(shared_seed.to_bytes(8))
    reseed(device, shared_seed, rank_offset=group.index + 1 if differ else 0)
