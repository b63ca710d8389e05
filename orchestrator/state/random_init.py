"""This module draws initial weights from the seed, with the same values under every layout."""

import zlib
from typing import Any

import torch
from torch import Tensor

from orchestrator.state.shards import MODEL, TensorShard
from strategies.meta_model import find_layers, meta_model, unit_of
from strategies.transformers_internals import set_initialized
from strategies.weights import ParamSpecs


class RandomInit:
    """This source runs the model's own initialisation layer by layer, with a seed for each layer.

    A rank therefore initialises only its stages' layers, and holds one unsharded layer at a time.
    """

    def __init__(self, config: Any, seed: int) -> None:
        self._model, self._seed = meta_model(config), seed
        self._layers = find_layers(self._model)[0]
        self._weights = ParamSpecs(self._model)
        self._initialised: dict[str, Tensor] = {}

    def load_into(self, shard: TensorShard) -> None:
        name = shard.name.removeprefix(MODEL)
        if name not in self._initialised:
            self._initialised = {}  # Free the previous layer before the next is allocated.
            self._initialised = self._initialise(unit_of(name, self._layers))
        shard.data.copy_(self._initialised[name][shard.slices])

    def _initialise(self, unit: str) -> dict[str, Tensor]:
        weights = [w for w in self._weights if unit_of(w.name, self._layers) == unit]
        for weight in weights:
            weight.put(torch.zeros(weight.shape))
        buffers = {n: b for n, b in self._model.named_buffers() if unit_of(n, self._layers) == unit}
        owners = dict.fromkeys(module for weight in weights for module, _ in weight.slots)
        for module in self._model.modules():
            # A parent may initialise its children's weights, so it runs too. The rest is skipped.
            set_initialized(module, owners.keys().isdisjoint(module.modules()))
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(zlib.crc32(f"{self._seed} {unit}".encode()))
            self._model.initialize_weights()
        initialised = {weight.name: weight.parameter.detach() for weight in weights}
        for weight in weights:
            weight.put(weight.parameter.to("meta"))
        return initialised | buffers


class FactoryInit:
    """This source calls a custom model's factory under the seed. Each rank builds all weights."""

    def __init__(self, config: Any, seed: int) -> None:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            self._tensors = config.make_model().state_dict()

    def load_into(self, shard: TensorShard) -> None:
        shard.data.copy_(self._tensors[shard.name.removeprefix(MODEL)][shard.slices])
