"""Random numbers for dropout. They follow from the step, so there is no state to save."""

import torch

from strategies.grid import Group


def reseed(device: torch.device, seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)


class Fork:
    """Gives a group's members different masks for a while, and then the same ones again."""

    def __init__(self, group: Group, device: torch.device) -> None:
        self._group, self._device, self._seed = group, device, 0

    def part(self) -> None:
        # Derived from the host generator, which recompute rewinds, so a second run repeats it.
        self._seed = torch.default_generator.initial_seed() * 6364136223846793005 % 2**62 + 1
        reseed(self._device, self._seed + 1 + self._group.index)

    def rejoin(self) -> None:
        reseed(self._device, self._seed)
