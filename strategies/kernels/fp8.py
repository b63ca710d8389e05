"""The layers' projections in fp8, through torchao. Weights and activations stay in bf16."""

import torch
from torch import Tensor, nn

from strategies import linear
from strategies.errors import UserError
from strategies.stage import Stage

ALIGNMENT = 16
FIRST_CAPABILITY = (8, 9)


def multiply_in_fp8(stage: Stage) -> None:
    """A virtual GPU rounds as a real one would, and is slower for it."""
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    device = stage.grid.device
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < FIRST_CAPABILITY:
        raise UserError(
            f"{torch.cuda.get_device_name(device)} has no fp8. Set train.precision=bf16."
        )
    config = Float8LinearConfig(emulate=device.type == "cpu", pad_inner_dim=True)
    stand_in = convert_to_float8_training(nn.Linear(1, 1, bias=False, device="meta"), config=config)

    def multiply(inputs: Tensor, weight: Tensor) -> Tensor:
        return torch.func.functional_call(stand_in, {"weight": weight}, inputs)

    for module in (module for layer in stage.layers for module in layer.modules()):
        if type(module) is nn.Linear and not any(size % ALIGNMENT for size in module.weight.shape):
            linear.take_over(module, multiply=multiply)
