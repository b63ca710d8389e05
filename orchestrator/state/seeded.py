"""Initial weights from the seed, the same under every layout."""

import zlib
from typing import Any

import torch
from torch import Tensor

from orchestrator.state.boxes import MODEL, Box
from strategies.skeleton import find_layers, skeleton, unit_of
from strategies.weights import Weights


class Seeded:
    """Runs the family's own initialisation on one layer at a time, each with a seed of its own.

    So a rank initialises only the layers of its stages, and never holds more than one whole.
    """

    def __init__(self, config: Any, seed: int) -> None:
        self._model, self._seed = skeleton(config), seed
        self._layers = find_layers(self._model)[0]
        self._weights = Weights(self._model)
        self._ready: dict[str, Tensor] = {}

    def fill(self, box: Box) -> None:
        name = box.name.removeprefix(MODEL)
        if name not in self._ready:
            self._ready = {}
            self._ready = self._initialise(unit_of(name, self._layers))
        box.data.copy_(self._ready[name][box.slices])

    def _initialise(self, unit: str) -> dict[str, Tensor]:
        weights = [w for w in self._weights if unit_of(w.name, self._layers) == unit]
        for weight in weights:
            weight.put(torch.zeros(weight.shape))
        buffers = {n: b for n, b in self._model.named_buffers() if unit_of(n, self._layers) == unit}
        holders = dict.fromkeys(module for weight in weights for module, _ in weight.slots)
        for module in self._model.modules():
            # A parent may initialise its children's weights, so it runs too. The rest is skipped.
            module._is_hf_initialized = holders.keys().isdisjoint(module.modules())
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(zlib.crc32(f"{self._seed} {unit}".encode()))
            self._model.initialize_weights()
        ready = {weight.name: weight.parameter.detach() for weight in weights}
        for weight in weights:
            weight.put(weight.parameter.to("meta"))
        return ready | buffers


class Made:
    """The weights that a user's own factory gives under the seed. Each rank makes them whole."""

    def __init__(self, config: Any, seed: int) -> None:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            self._tensors = config.make_model().state_dict()

    def fill(self, box: Box) -> None:
        box.data.copy_(self._tensors[box.name.removeprefix(MODEL)][box.slices])
