"""Reading a model's shape off its skeleton, for the planner. No weight is made or fetched."""

import math
from typing import Any

from torch import nn

from orchestrator.engine.activations import trace_activations
from orchestrator.planner.shape import ModelShape
from strategies.blocks import Block, find_blocks, output_dim
from strategies.expert import find_experts
from strategies.kernels.options import KernelOptions
from strategies.lora import Lora, is_adapter
from strategies.skeleton import find_layers, skeleton


def shape_of(
    config: Any, *, masked: bool, lora: Lora | None = None, kernels: KernelOptions = KernelOptions()
) -> ModelShape:
    """`masked`: attention is given a mask, as it is for packed documents."""
    model, text = skeleton(config), config.get_text_config()
    if lora:
        lora.attach(model)
    layers = find_layers(model)[1]
    blocks = [block for layer in layers for block in find_blocks(model, layer)]
    attention = [block for block in blocks if block.heads]
    experts = find_experts(layers)
    top_k = (getattr(text, "num_experts_per_tok", None) or 1) if experts else 0
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    width = embedding.weight.shape[1]

    def active(layer: nn.Module) -> int:
        idle = (_size(e) * (1 - top_k / e.num_experts) for e in find_experts(layer))
        return _size(layer) - int(sum(idle))

    columns = sum(p.weight.shape[output_dim(p)] for b in blocks for p in _projections(b.columns))
    # An expert has two or three matrices, and all but the last open it.
    opening = (_size(e) / e.num_experts * (2 / 3 if e.has_gate else 1 / 2) for e in experts)
    columns += top_k * sum(opening) / width
    return ModelShape(
        parameters=_size(model),
        layers=tuple(map(_size, layers)),
        width=width,
        vocabulary=text.vocab_size,
        heads=frozenset((block.heads, block.kv_heads) for block in attention),
        head_width=max(map(_head_width, attention), default=0),
        columns=(columns or 2 / 3 * _size(layers) / width) / len(layers),
        tied=getattr(head, "weight", None) is embedding.weight,
        experts=math.gcd(*(e.num_experts for e in experts)),
        top_k=top_k,
        in_experts=sum(map(_size, experts)),
        active=tuple(map(active, layers)) if experts else None,
        adapters=sum(p.numel() for name, p in model.named_parameters() if is_adapter(name)),
        fused_loss=kernels.fused_loss is not None,
        # Last, as it changes the model.
        traced=trace_activations(model, masked=masked, kernels=kernels),
    )


def attention_windows(config: Any) -> list[int | None]:
    """Returns the sliding window of each layer that has attention, or None for one without."""
    text = config.get_text_config()
    window = getattr(text, "sliding_window", None)
    windows = {"full_attention": None, "attention": None, "sliding_attention": window}
    windows["chunked_attention"] = getattr(text, "attention_chunk_size", None)
    if kinds := getattr(text, "layer_types", None):
        return [windows[kind] for kind in kinds if kind in windows]
    return [window] * getattr(text, "num_hidden_layers", 0)


def _size(module: nn.Module) -> int:
    return sum(p.numel() for p in module.parameters())


def _projections(by_name: dict[str, nn.Module]) -> list[Any]:
    return list(by_name.values())


def _head_width(block: Block) -> int:
    last = _projections(block.rows)[0]
    return last.weight.shape[1 - output_dim(last)] // block.heads
