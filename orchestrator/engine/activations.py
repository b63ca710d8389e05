"""What a model's forward pass keeps for its backward pass, counted on tensors that hold no data."""

import logging
import sys
from collections import defaultdict
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd.graph import saved_tensors_hooks
from torch.utils._pytree import tree_leaves, tree_map_only

from orchestrator.planner.shape import Activations
from strategies import hooks
from strategies.batch import Documents
from strategies.blocks import FUSED_GATE_UP, find_blocks
from strategies.expert import find_experts
from strategies.kernels.attention import use_fused_attention
from strategies.kernels.options import KernelOptions
from strategies.skeleton import find_layers
from strategies.stage import call

TOKENS = 251
"""A prime, so that no width is taken for it."""


def trace_activations(
    model: Any, *, masked: bool, kernels: KernelOptions
) -> dict[tuple[int, bool], Activations] | None:
    """The keys are the bytes of a number, and whether the layers are compiled.

    It returns None for a family whose forward pass needs the numbers.
    """
    # The mode logs each error that it raises.
    logging.getLogger(FakeTensorMode.__module__).setLevel(logging.CRITICAL)
    documents = None
    try:
        if kernels.fused_attention:
            use_fused_attention(model)
            documents = Documents.of(torch.arange(TOKENS)[None], sys.maxsize, packed=kernels.packed)
        with FakeTensorMode(allow_non_fake_inputs=True), torch.enable_grad():
            tracer = _Tracer(model, masked=masked)
            with saved_tensors_hooks(tracer.count, lambda tensor: tensor):
                call(model, torch.ones(1, TOKENS, dtype=torch.long), None, documents)
    except Exception:
        return None
    return {key: tracer.activations(*key) for key in product((2, 4), (False, True))}


class _Tracer:
    """Runs in bf16, and each kind of layer only once.

    It also counts what a compiled layer would keep. That computes norms and activation functions
    again in its backward pass, so it keeps only their inputs.
    """

    def __init__(self, model: Any, *, masked: bool) -> None:
        self._masked, self._vocabulary = masked, model.config.get_text_config().vocab_size
        self._width = model.get_input_embeddings().weight.shape[1]
        self._numbers: dict[tuple[str, bool], float] = defaultdict(float)
        self._other_bytes: dict[tuple[str, bool], float] = defaultdict(float)
        self._seen: dict[tuple[int, bool], Any] = {}
        self._in_norm = False
        self._places, self._weight = ["ends"], 1.0
        self._outputs: dict[Any, Any] = {}
        for module in model.modules():
            for name, p in module.named_parameters(recurse=False):
                fake = nn.Parameter(torch.empty(p.shape, dtype=torch.bfloat16), p.requires_grad)
                setattr(module, name, fake)
                self._ignore(fake)

        layers = find_layers(model)[1]
        kinds = [(type(layer), *(p.shape for p in layer.parameters())) for layer in layers]
        for layer, kind in zip(layers, kinds, strict=True):
            share = kinds.count(kind) / len(layers)
            hooks.replace_forward(layer, partial(self._layer, layer.forward, kind, share))
            split = [block for block in find_blocks(model, layer) if not block.gathered]
            for last in (row for block in split for row in block.rows.values()):
                hooks.after(last, self._leave_block)
            blocks = [block.module for block in split]
            for block in (*blocks, *find_experts(layer)):
                place = "inside" if block in blocks else "experts"
                hooks.replace_forward(block, partial(self._block, block.forward, place))
            self._watch_pointwise(layer)

    def _watch_pointwise(self, layer: nn.Module) -> None:
        for module in layer.modules():
            if "Norm" in type(module).__name__:
                hooks.replace_forward(module, partial(self._norm, module.forward))
            is_gated = any(hasattr(module, name) for name in ("gate_proj", *FUSED_GATE_UP))
            for name, child in module.named_children():
                if is_gated and name.startswith("act"):
                    hooks.after(child, self._gate)

    def _norm(self, forward: Any, *args: Any, **kwargs: Any) -> Any:
        self._count(hooks.activation_in(args, kwargs), compiled=True)
        self._in_norm = True
        output = forward(*args, **kwargs)
        self._in_norm = False
        return output

    def _gate(self, tensor: Tensor) -> Tensor:
        self._is_new(tensor, compiled=True)
        return tensor

    def _layer(self, forward: Any, kind: Any, share: float, *args: Any, **kwargs: Any) -> Any:
        if kind not in self._outputs:
            args, kwargs = tree_map_only(Tensor, self._without_mask, (args, kwargs))
            for tensor in tree_leaves((args, kwargs)):  # rotations are shared by all layers
                if isinstance(tensor, Tensor) and tensor is not hooks.activation_in(args, kwargs):
                    self._ignore(tensor)
            self._places, self._weight = ["between"], share
            self._outputs[kind] = forward(*args, **kwargs)
            self._places, self._weight = ["ends"], 1.0
        return self._outputs[kind]

    def _without_mask(self, tensor: Tensor) -> Tensor | None:
        """With no numbers to look at, the model makes a mask even where it needs none."""
        is_mask = tensor.ndim == 4 and tensor.dtype == torch.bool
        return None if is_mask and not self._masked else tensor

    def _block(self, forward: Any, place: str, *args: Any, **kwargs: Any) -> Any:
        self._places.append("entering")
        self.count(hooks.activation_in(args, kwargs))
        self._places[-1] = place
        output = forward(*args, **kwargs)
        self._places.pop()
        return output

    def _leave_block(self, tensor: Tensor) -> Tensor:
        self._places[-1] = "between"
        return tensor

    def _ignore(self, tensor: Tensor) -> None:
        for compiled in (False, True):
            self._is_new(tensor, compiled=compiled)

    def _is_new(self, tensor: Tensor, *, compiled: bool) -> bool:
        storage = tensor.untyped_storage()
        is_new = (id(storage), compiled) not in self._seen
        self._seen[id(storage), compiled] = storage
        return is_new

    def count(self, tensor: Tensor) -> Tensor:
        self._count(tensor, compiled=False)
        if not self._in_norm:
            self._count(tensor, compiled=True)
        return tensor

    def _count(self, tensor: Tensor, *, compiled: bool) -> None:
        if not self._is_new(tensor, compiled=compiled):
            return
        place, size = self._places[-1], tensor.untyped_storage().nbytes() / TOKENS
        if tensor.shape[-2:] == (TOKENS, TOKENS):
            place, size = "scores" if size > 4 * TOKENS else "mask", size / TOKENS
        elif place == "ends" and tensor.shape[-1:] == (self._vocabulary,):
            place, size = "logit", size / self._vocabulary
        elif place == "experts":  # tokens on their way to and from them are not split
            place = "entering" if tensor.shape[-1:] == (self._width,) else "inside"
        if tensor.dtype == torch.bfloat16:
            self._numbers[place, compiled] += size * self._weight / 2
        else:
            self._other_bytes[place, compiled] += size * self._weight

    def activations(self, number: int, compiled: bool) -> Activations:
        keys = [(place, compiled) for place in Activations._fields]
        return Activations(*(self._numbers[key] * number + self._other_bytes[key] for key in keys))
