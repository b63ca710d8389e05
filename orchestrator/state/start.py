"""The weights that a run starts from, and those of a LoRA run with its adapters merged in."""

import zlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from orchestrator.state.boxes import MODEL, Box, Source
from orchestrator.state.checkpoint import Checkpoint
from orchestrator.state.pretrained import Pretrained
from orchestrator.state.seeded import Made, Seeded
from strategies import UserError
from strategies.blocks import output_dim
from strategies.lora import DOWN, UP, Lora, is_adapter
from strategies.skeleton import skeleton


@dataclass(frozen=True)
class Start:
    model: Any
    """The `transformers` config."""
    weights: Path | None
    """A Hugging Face folder. None: they come from the seed."""
    seed: int
    checkpoints: tuple[Path, ...] = ()
    """Of other runs. What one has takes the place of all before it."""
    lora: Lora | None = None

    def open(self) -> Source:
        return _Starting(self)

    @property
    def loads_adapters(self) -> bool:
        return any(map(_holds_adapters, self.checkpoints))

    @property
    def loads_weights(self) -> bool:
        return not all(map(_holds_adapters, self.checkpoints))

    def check(self) -> None:
        """Refuses a last checkpoint that is of another model."""
        model, shapes = skeleton(self.model), Checkpoint(self.checkpoints[-1]).shapes()
        has_adapters = any(map(is_adapter, shapes))
        if has_adapters and not self.lora:
            raise UserError(
                f"{self.checkpoints[-1]} holds only adapters. Give that run's lora keys to "
                "train them on, or set model.path to its model/ to train every weight."
            )
        if self.lora and has_adapters:
            self.lora.attach(model)
        wanted = {
            MODEL + name: tuple(parameter.shape)
            for name, parameter in model.named_parameters()
            if is_adapter(name) == has_adapters
        }
        trained = {n.replace("exp_avg.", MODEL, 1) for n in shapes if n.startswith("exp_avg.")}
        for name in sorted(trained | wanted.keys()):
            if shapes.get(name) != wanted.get(name):
                raise UserError(
                    f"checkpoint.load is of another model: it has {name.removeprefix(MODEL)} as "
                    f"{shapes.get(name, 'nothing')}, and this as {wanted.get(name, 'nothing')}. "
                    "Give the model and lora keys of the run that saved it."
                )


def _holds_adapters(checkpoint: Path) -> bool:
    return any(map(is_adapter, Checkpoint(checkpoint).shapes()))


class _Starting:
    def __init__(self, start: Start) -> None:
        self._start = start
        self._loaded = {name: c for c in map(Checkpoint, start.checkpoints) for name in c.shapes()}

    def fill(self, box: Box) -> None:
        if box.name in self._loaded:
            self._loaded[box.name].fill(box)
        elif box.name.endswith(UP):
            box.data.zero_()
        elif box.name.endswith(DOWN):  # as `peft` and `nn.Linear` start
            seed = zlib.crc32(f"{self._start.seed} {box.name}".encode())
            whole = torch.rand(box.shape, generator=torch.Generator().manual_seed(seed))
            box.data.copy_(((2 * whole - 1) * box.shape[1] ** -0.5)[box.slices])
        else:
            self._own_weights.fill(box)

    @cached_property
    def _own_weights(self) -> Source:
        start = self._start
        if start.weights:
            return Pretrained(start.model, start.weights)
        return (Made if start.model.model_type == "own" else Seeded)(start.model, start.seed)


class Merged:
    """Fills whole tensors. It adds in fp32, so that a weight is rounded only once."""

    def __init__(self, start: Start, checkpoint: Checkpoint) -> None:
        assert start.lora
        self._base, self._checkpoint, self._scale = start.open(), checkpoint, start.lora.scale
        self._model, self._shapes = skeleton(start.model), checkpoint.shapes()

    def fill(self, box: Box) -> None:
        module, _, attribute = box.name.rpartition(".")
        if attribute != "weight" or f"{module}.{DOWN}" not in self._shapes:
            (self._checkpoint if box.name in self._shapes else self._base).fill(box)
            return
        self._base.fill(Box.whole(box.name, weight := torch.empty(box.shape)))
        change = self._read(f"{module}.{UP}") @ self._read(f"{module}.{DOWN}") * self._scale
        is_turned = output_dim(self._model.get_submodule(module.removeprefix(MODEL)))
        box.data.copy_(weight.add_(change.T if is_turned else change))

    def _read(self, name: str) -> torch.Tensor:
        self._checkpoint.fill(box := Box.whole(name, torch.empty(self._shapes[name])))
        return box.data
