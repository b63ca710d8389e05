"""Cutting any model into pipeline stages.

Every stage runs the model's own `forward`, so masks, positions and scaling come out as the family
wants them. The layers of earlier stages are stubs that return the activation which this stage
received, and the first layer of the next stage is a stub that stops the forward.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from strategies.balance import Tally
from strategies.batch import Documents, MicroBatch
from strategies.errors import UserError
from strategies.grid import Grid
from strategies.hooks import activation_in, replace_forward
from strategies.kernels.attention import has_flash
from strategies.kernels.options import KernelOptions
from strategies.linear import Owed
from strategies.lora import Lora, is_adapter
from strategies.skeleton import find_layers, skeleton
from strategies.weights import Weights


class Stop(Exception):
    """Carries a stage's output out of the model's forward."""

    def __init__(self, activation: Tensor) -> None:
        self.activation = activation


def _stop(*args: Any, **kwargs: Any) -> None:
    raise Stop(activation_in(args, kwargs))


def _as_layer_output(activation: Tensor, extras: int | None) -> Any:
    return activation if extras is None else (activation, *[None] * extras)


def call(
    model: nn.Module,
    ids: Tensor,
    positions: Tensor | None = None,
    documents: Documents | None = None,
) -> Any:
    # Packed documents are kept apart by restarting positions, if there is no mask and no cache.
    packed = {"position_ids": positions, "documents": documents}
    return model(
        input_ids=ids, use_cache=False, **{k: v for k, v in packed.items() if v is not None}
    )


@dataclass(frozen=True)
class Outline:
    """What cutting a model needs to know about its forward."""

    entry: frozenset[str]
    """The modules that run before the first layer."""
    width: tuple[int, ...]
    """The shape of one token's activation between layers."""
    extras: int | None
    """How many values a layer returns after the activation; None if it returns no tuple."""


def trace(config: Any) -> Outline:
    """Runs the forward on two tokens with stubs for layers, trying each form of layer output."""
    for extras in (None, 1, 2, 0, 3):
        try:
            return _trace(skeleton(config).eval(), extras)
        except (ValueError, TypeError, IndexError, AttributeError, RuntimeError):
            continue
    raise UserError("its layers do not hand one activation from each to the next")


def without_layers(config: Any) -> Any:
    """Returns the model at its real sizes, with zeros for weights and layers that do nothing."""
    model, extras = skeleton(config).eval(), trace(config).extras
    Weights(model).drop(model.modules(), torch.device("cpu"), torch.float32)
    for layer in find_layers(model)[1]:
        replace_forward(layer, lambda *a, **k: _as_layer_output(activation_in(a, k), extras))
    return model


def _trace(model: nn.Module, extras: int | None) -> Outline:
    Weights(model).drop(model.modules(), torch.device("cpu"), torch.float32)
    entry: set[str] = set()
    seen: list[Tensor] = []

    def pass_on(*args: Any, **kwargs: Any) -> Any:
        seen.append(activation_in(args, kwargs))
        return _as_layer_output(seen[-1], extras)

    names = {module: name for name, module in model.named_modules()}
    for module in names:
        module.register_forward_pre_hook(lambda m, _: None if seen else entry.add(names[m]))
    *others, last = find_layers(model)[1]
    for layer in others:
        replace_forward(layer, pass_on)
    replace_forward(last, _stop)
    try:
        call(model, torch.ones(1, 2, dtype=torch.long))
    except Stop as stop:
        seen.append(stop.activation)
    if len(seen) != len(others) + 1 or any(a is not b for a, b in pairwise(seen)):
        raise ValueError("something other than the layers changes the activation")
    return Outline(frozenset(entry), tuple(seen[0].shape[2:]), extras)


class Stage(nn.Module):
    """Consecutive layers of a model, with the embedding if they are first and the head if last."""

    def __init__(
        self,
        config: Any,
        index: int,
        grid: Grid,
        dtype: torch.dtype,
        lora: Lora | None,
        kernels: KernelOptions,
    ) -> None:
        super().__init__()
        self.model = skeleton(config)
        if lora:
            lora.attach(self.model)
        self.weights = Weights(self.model)
        self.fixed = {w for w in self.weights if lora and not is_adapter(w.name)}
        """The weights under adapters. They have no master, and are no part of the run's state."""
        self.kernels, self._has_flash = kernels, has_flash(grid.device, dtype)
        self.index, self.grid, self.dtype = index, grid, dtype
        self.is_first, self.is_last = index == 0, index == len(grid.layout.stages) - 1
        every_layer = find_layers(self.model)[1]
        own = grid.layout.layers_of(index)
        self.layers = [every_layer[number] for number in own]
        self.vocabulary: int = self.model.config.get_text_config().vocab_size
        self.owed: dict[nn.Module, list[Owed]] = {}
        """By layer, under the zero-bubble schedule."""
        self.state: Any = None
        """What keeps the weights, and sums their gradients over the replicas."""
        self.batch: MicroBatch | None = None
        """During a forward pass."""
        self._received: Tensor | None = None
        self._tally = Tally.of(self.model)
        if not (self.is_first and self.is_last):
            self.outline = trace(config)
            self._cut(list(every_layer[: own.start]), list(every_layer[own.stop :]))
        for module in self.model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(grid.device))

    def _cut(self, earlier: list[nn.Module], later: list[nn.Module]) -> None:
        inside = set(find_layers(self.model)[1].modules())
        outside = {name: m for name, m in self.model.named_modules() if m not in inside}
        entry = {module for name, module in outside.items() if name in self.outline.entry}
        exit_ = set(outside.values()) - entry
        for weight in self.weights:
            holders = {module for module, _ in weight.slots}
            if holders & entry and holders & exit_:  # tied embeddings
                weight.share("ends", partial=True)

        foreign = {module for layer in earlier + later for module in layer.modules()}
        foreign |= set() if self.is_first else entry
        foreign |= set() if self.is_last else exit_
        self.weights.drop(foreign, self.grid.device, self.dtype)
        for layer in earlier:
            replace_forward(layer, self._hand_over)
        for layer in later:
            replace_forward(layer, _stop)

    def _hand_over(self, *_args: Any, **_kwargs: Any) -> Any:
        assert self._received is not None
        return _as_layer_output(self._received, self.outline.extras)

    def kept_buffers(self, *, once: bool) -> dict[str, Tensor]:
        """The buffers that are saved with the model. With `once`, those that this stage saves."""
        if once and any(self.grid.position._replace(pp=0)):
            return {}
        own = {buffer for layer in self.layers for buffer in layer.buffers()}
        in_layers = set(find_layers(self.model)[1].buffers())
        saved = self.model.state_dict().keys()
        return {
            name: buffer
            for name, buffer in self.model.named_buffers()
            if name in saved
            if buffer in own or (buffer not in in_layers and (self.is_first or not once))
        }

    def empty_input(self, batch: MicroBatch) -> list[Tensor]:
        """Room for what passes between two stages, in either direction."""
        rows, length = self._own_tokens(batch.ids).shape
        room = [batch.ids.new_empty(rows, length, *self.outline.width, dtype=self.dtype)]
        if self._tally:
            room.append(batch.ids.new_empty(rows, 2, self._tally.experts, dtype=torch.float32))
        return room

    def forward(self, batch: MicroBatch, *received: Tensor) -> list[Tensor]:
        """Returns the activation or, at the end, the logits or their loss. Then any tally."""
        self.batch, self._received = batch, received[0] if received else None
        if self._tally:
            self._tally.clear()  # A recompute has noted its logits too.
        try:
            documents = None
            if self.kernels.fused_attention:
                documents = batch.documents.with_flash(self._has_flash)
            output = call(self.model, batch.ids, batch.positions, documents).logits
        except Stop as stop:
            output = stop.activation if self.is_last else stop.activation.to(self.dtype)
        finally:
            self.batch = self._received = None
        if not self._tally:
            return [output]
        return [output, sum(received[1:], self._tally.finish(self._own_tokens(batch.real)))]

    def _own_tokens(self, tensor: Tensor) -> Tensor:
        layout, position = self.grid.layout, self.grid.position
        index = position.cp * layout.tp + position.tp if layout.sequence_parallel else position.cp
        return tensor.chunk(layout.slices, 1)[index]
