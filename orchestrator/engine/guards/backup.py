"""This module undoes what a step's passes did to the persistent buffers and the random state."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from strategies.stage import Stage


class StepBackup:
    """Without this, a replay would draw other numbers, and a buffer would count its rows twice."""

    def __init__(self, stages: Sequence[Stage]) -> None:
        self._slots: list[tuple[nn.Module, str]] = []
        for stage in stages:
            for name in stage.saved_buffers(deduplicate=False):
                path, _, attribute = name.rpartition(".")
                self._slots.append((stage.model.get_submodule(path), attribute))
        self._saved: list[tuple[Tensor, Tensor]] = []  # Each buffer comes with a copy of its value.
        self._generators = [torch.default_generator]
        if (device := stages[0].grid.device).type == "cuda":
            self._generators.append(torch.cuda.default_generators[device.index])
        self._random_states: list[tuple[torch.Generator, Tensor]] = []

    def save(self) -> None:
        """A generator's state is on the host, so this does not wait for the GPU."""
        buffers = [getattr(module, attribute) for module, attribute in self._slots]
        self._saved = [(buffer, buffer.detach().clone()) for buffer in buffers]
        self._random_states = [(each, each.get_state()) for each in self._generators]

    def restore(self) -> None:
        for (module, attribute), (buffer, value) in zip(self._slots, self._saved, strict=True):
            buffer.detach().copy_(value)
            setattr(module, attribute, buffer)  # The model may have bound another tensor.
        for generator, state in self._random_states:
            generator.set_state(state)

    def checksum(self) -> Tensor | float:
        """Returns a sum of the saved buffers."""
        return sum((value.double().nan_to_num().sum() for _, value in self._saved), 0.0)

    def has_drawn(self) -> bool:
        """Returns whether torch's random numbers have been used since `save`."""
        return not all(each.get_state().equal(state) for each, state in self._random_states)
