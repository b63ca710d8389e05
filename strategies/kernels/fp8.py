"""This module runs the layers' matmuls in fp8. Weights and activations stay in bf16."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from strategies.errors import UserError
from strategies.parallel.projection import patch_projection
from strategies.stage import Stage

ALIGNMENT = 16  # fp8 kernels need both dimensions of a weight to be multiples of this number.
MIN_COMPUTE_CAPABILITY = (8, 9)


def apply_fp8(stage: Stage) -> None:
    """Switches each aligned projection to torchao's fp8 matmul. A CPU emulates its rounding."""
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    device = stage.grid.device
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < MIN_COMPUTE_CAPABILITY:
        raise UserError(
            f"{torch.cuda.get_device_name(device)} has no fp8. Set train.precision=bf16."
        )
    config = Float8LinearConfig(emulate=device.type == "cpu", pad_inner_dim=True)
    template = nn.Linear(1, 1, bias=False, device="meta")
    fp8_linear = convert_to_float8_training(template, config=config)

    def multiply(inputs: Tensor, weight: Tensor) -> Tensor:
        if not torch.is_grad_enabled() and stage.batch and stage.batch.wants_logits:
            return F.linear(inputs, weight)  # Samples are those of the export, which is in bf16.
        return torch.func.functional_call(fp8_linear, {"weight": weight}, inputs)

    for module in (module for layer in stage.layers for module in layer.modules()):
        if type(module) is nn.Linear and not any(size % ALIGNMENT for size in module.weight.shape):
            patch_projection(module).multiply = multiply
