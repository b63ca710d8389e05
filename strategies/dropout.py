"""Random numbers for dropout. They follow from the step, so there is no state to save."""

import zlib

import torch

from strategies import hooks
from strategies.grid import Group

MEMBER_BITS = 10


def reseed(device: torch.device, common: int, member: int = 0) -> None:
    seed = common << MEMBER_BITS | member
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)


@hooks.uncompiled
def next_masks(device: torch.device, group: Group, *, differ: bool) -> None:
    """Moves a TP group on to new masks: the same where the members hold the same activation.

    The seed is the only state, and recompute rewinds it. Its low bits tell the members apart.
    """
    common = torch.default_generator.initial_seed() >> MEMBER_BITS
    common = zlib.crc32(common.to_bytes(8))
    reseed(device, common, member=group.index + 1 if differ else 0)
