"""This module records the norms of tensors that one rank receives and computes in a step.

A reduced gradient no longer shows whose numbers were wrong, so these are taken before it.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from orchestrator.engine.guards.compare import Entry, Label
from strategies import hooks, torch_internals
from strategies.batch import to_device
from strategies.parallel.expert import find_experts
from strategies.stage import Stage

LOSS = Label("loss", "loss", is_forward=True)
SKETCH_SIZE = 8


class Trace:
    """A trace stays on the device until it is read, so an ordinary step does not wait for it."""

    def __init__(self, *, is_detailed: bool) -> None:
        self.is_detailed = is_detailed
        self._labels: list[Label] = []
        self._values: list[Tensor] = []
        self._sketches: dict[int, Tensor] = {}  # The keys are indices of `_labels`.

    def add(self, label: Label, tensor: Tensor | None) -> None:
        if tensor is None:  # Autograd passes None for a gradient that is not defined.
            return
        tensor = tensor.detach() if tensor.is_floating_point() else tensor.float()
        dtype = torch.promote_types(tensor.dtype, torch.float32)
        if self.is_detailed and label.kind not in ("message", "loss") and tensor.numel():
            self._sketches[len(self._labels)] = _sketch(tensor)
        self._labels.append(label)
        self._values += torch.linalg.vector_norm(tensor, dtype=dtype), tensor.sum(dtype=dtype)

    def read(self) -> list[Entry]:
        values = _to_host(self._values)
        sketches = dict(zip(self._sketches, _to_host([*self._sketches.values()]), strict=True))
        return [
            Entry(label, values[2 * index], values[2 * index + 1], sketches.get(index, ()))
            for index, label in enumerate(self._labels)
        ]


def _to_host(tensors: list[Tensor]) -> list[Any]:
    return torch.stack(tensors).tolist() if tensors else []


def _sketch(tensor: Tensor) -> Tensor:
    """Returns several sums of the elements, each with a fixed random sign for each row and column.

    The root mean square of two sketches' difference estimates the norm of the tensors' difference.
    """
    matrix = torch.atleast_2d(tensor).flatten(0, -2)
    rows, columns = (
        _signs(seed, 1 << size.bit_length(), tensor.dtype, tensor.device)[:size]
        for seed, size in enumerate(matrix.shape)
    )
    return (matrix @ columns * rows).sum(0, dtype=torch.float32)


@cache
def _signs(seed: int, count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    bits = torch.randint(2, (count, SKETCH_SIZE), generator=torch.Generator().manual_seed(seed))
    return to_device((2 * bits - 1).to(dtype), device)


class Tracer:
    """A tracer hooks a rank's stages while they compute a step.

    Every trace has what enters and leaves each stage. A detailed trace adds each layer's output,
    each weight's gradient, and what the collectives of TP, CP and EP send and receive.
    """

    def __init__(self, stages: Sequence[Stage]) -> None:
        self._stages, self._grid = stages, stages[0].grid
        self._trace = Trace(is_detailed=False)
        self._is_forward = False

    @contextmanager
    def recording(self, trace: Trace) -> Iterator[None]:
        self._trace = trace
        with ExitStack() as handles:
            for stage in self._stages:
                for handle in self._hook_ends(stage):
                    handles.enter_context(handle)
                for handle in self._hook_inside(stage) if trace.is_detailed else ():
                    handles.enter_context(handle)
            for group in self._grid.groups.values() if trace.is_detailed else ():
                if self._on_message not in group.observers:  # Some axes share one list.
                    group.observers.append(self._on_message)
                    handles.callback(group.observers.remove, self._on_message)
            yield

    def _hook_ends(self, stage: Stage) -> Iterator[Any]:
        if self._grid.layout.pp > 1 or self._trace.is_detailed:
            yield stage.register_forward_pre_hook(self._before_stage)
            yield stage.register_forward_hook(self._after_stage)
        if stage.is_first:
            yield stage.layers[0].register_forward_hook(self._after_first_layer, with_kwargs=True)

    def _hook_inside(self, stage: Stage) -> Iterator[Any]:
        for number, layer in enumerate(stage.layers):
            label = Label(f"{stage.index} layer {number}", "activation", is_forward=True)
            yield layer.register_forward_hook(partial(self._after_layer, label))
        experts = find_experts(stage) if self._grid.layout.ep > 1 else []
        pooled = {weight for module in experts for weight in stage.weights.under(module)}
        gathered = torch_internals.unsharded_parameters(stage)
        for weight in stage.weights:
            parameter = gathered.get(weight.parameter, weight.parameter)
            if parameter.requires_grad:
                label = Label(f"{stage.index} {weight.name}", "weight", is_pooled=weight in pooled)
                yield parameter.register_hook(partial(self._trace.add, label))

    def _before_stage(self, stage: Stage, arguments: tuple[Any, ...]) -> None:
        self._is_forward = True
        for number, tensor in enumerate(arguments[1:]):
            self._follow(f"{stage.index} input {number}", tensor, is_received=True)

    def _after_stage(self, stage: Stage, _arguments: Any, outputs: list[Tensor]) -> None:
        self._is_forward = False
        for number, tensor in enumerate(() if stage.is_last else outputs):
            self._follow(f"{stage.index} output {number}", tensor, is_received=False)

    def _follow(self, name: str, tensor: Tensor, *, is_received: bool) -> None:
        """Records a tensor that passes between stages, and its gradient, which goes back."""
        self._trace.add(Label(name, "activation", is_forward=True, is_received=is_received), tensor)
        self._add_gradient(Label(name, "gradient", is_received=not is_received), tensor)

    def _after_first_layer(self, _layer: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        """Records the earliest gradient, which an error anywhere later in the model changes."""
        activation = hooks.activation_in(args, kwargs)
        earliest = activation if activation.requires_grad else _activation_out(output)
        self._add_gradient(Label("first layer", "gradient"), earliest)

    def _after_layer(self, label: Label, _layer: nn.Module, _arguments: Any, output: Any) -> None:
        self._trace.add(label, _activation_out(output))

    def _add_gradient(self, label: Label, tensor: Tensor | None) -> None:
        if tensor is not None and tensor.requires_grad:
            tensor.register_hook(partial(self._trace.add, label))

    def _on_message(self, axis: str, tensor: Tensor, is_received: bool) -> None:
        self._trace.add(Label(axis, "message", self._is_forward, is_received, axis == "ep"), tensor)


def _activation_out(output: Any) -> Tensor | None:
    """Returns the first tensor in a layer's output. A custom layer may return any object."""
    return next((x for x in torch_internals.tree_leaves(output) if isinstance(x, Tensor)), None)
