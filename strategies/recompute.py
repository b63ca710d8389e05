"""Trading arithmetic for memory: a layer's activations are made again in its backward pass."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

import strategies.kernels.attention  # noqa: F401  It registers two of the operators below.
from strategies import hooks
from strategies.layout import Layout
from strategies.stage import Stage

aten = torch.ops.aten
SAVE_OPS = {
    aten.mm,
    aten.addmm,
    aten._grouped_mm,
    aten._scaled_mm,
    aten._scaled_dot_product_flash_attention,
    aten._scaled_dot_product_flash_attention_for_cpu,
    aten._scaled_dot_product_efficient_attention,
    aten._scaled_dot_product_cudnn_attention,
    torch.ops.torch_attn._varlen_attn,
    torch.ops.orchestrator.cpu_varlen_attention,
    torch.ops.higher_order.flex_attention,
}


def _selective_policy(_context: Any, operation: Any, *_args: Any, **_kwargs: Any) -> Any:
    is_saved = getattr(operation, "overloadpacket", operation) in SAVE_OPS
    return CheckpointPolicy.MUST_SAVE if is_saved else CheckpointPolicy.PREFER_RECOMPUTE


def _selective_contexts() -> Any:
    return create_selective_checkpoint_contexts(_selective_policy)


def checkpointed(forward: Callable[..., Any], layout: Layout) -> Callable[..., Any]:
    """`full` keeps only a layer's input. `selective` keeps its projections and attention too."""
    if layout.recompute == "none":
        return forward
    options: dict[str, Any] = {"use_reentrant": False}
    if layout.ep > 1:  # Stopping early could leave a rank out of its group's all-to-all.
        options["early_stop"] = False
    if layout.recompute == "selective":
        options["context_fn"] = _selective_contexts

    def with_checkpoint(*args: Any, **kwargs: Any) -> Any:
        return checkpoint(partial(forward, **kwargs), *args, **options)

    return with_checkpoint


def recompute_layers(stage: Stage) -> None:
    for layer in stage.layers:
        hooks.replace_forward(layer, checkpointed(layer.forward, stage.grid.layout))
