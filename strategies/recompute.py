"""Trading arithmetic for memory: a layer's activations are made again in its backward pass."""

from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

from strategies import hooks
from strategies.stage import Stage

aten = torch.ops.aten
DEAR = {
    aten.mm,
    aten.addmm,
    aten._grouped_mm,
    aten._scaled_mm,
    aten._scaled_dot_product_flash_attention,
    aten._scaled_dot_product_flash_attention_for_cpu,
    aten._scaled_dot_product_efficient_attention,
    aten._scaled_dot_product_cudnn_attention,
}


def _keep_what_is_dear(_context: Any, operation: Any, *_args: Any, **_kwargs: Any) -> Any:
    dear = getattr(operation, "overloadpacket", None) in DEAR
    return CheckpointPolicy.MUST_SAVE if dear else CheckpointPolicy.PREFER_RECOMPUTE


def recompute_layers(stage: Stage) -> None:
    """`full` keeps only a layer's input. `selective` keeps its projections and attention too."""
    layout = stage.grid.layout
    # Stopping at the last tensor that is needed could leave a rank out of its group's all-to-all.
    options: dict[str, Any] = {"use_reentrant": False, "early_stop": layout.ep == 1}
    if layout.recompute == "selective":
        options["context_fn"] = partial(create_selective_checkpoint_contexts, _keep_what_is_dear)
    for layer in stage.layers:
        hooks.replace_forward(layer, partial(checkpoint, layer.forward, **options))
