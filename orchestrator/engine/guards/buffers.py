"""This module undoes what a step's forward passes did to the model's persistent buffers."""

from collections.abc import Sequence

from torch import Tensor, nn

from strategies.stage import Stage


class BufferBackup:
    """Without this, a replay would count its rows twice in a buffer of running statistics."""

    def __init__(self, stages: Sequence[Stage]) -> None:
        self._slots: list[tuple[nn.Module, str]] = []
        for stage in stages:
            for name in stage.saved_buffers(deduplicate=False):
                path, _, attribute = name.rpartition(".")
                self._slots.append((stage.model.get_submodule(path), attribute))
        self._saved: list[tuple[Tensor, Tensor]] = []  # Each buffer comes with a copy of its value.

    def save(self) -> None:
        buffers = [getattr(module, attribute) for module, attribute in self._slots]
        self._saved = [(buffer, buffer.detach().clone()) for buffer in buffers]

    def restore(self) -> None:
        for (module, attribute), (buffer, value) in zip(self._slots, self._saved, strict=True):
            buffer.detach().copy_(value)
            setattr(module, attribute, buffer)  # The model may have bound another tensor.

    def checksum(self) -> Tensor | float:
        return sum((value.double().nan_to_num().sum() for _, value in self._saved), 0.0)
