"""Low-rank adapters, as two more parameters of a projection.

They are not modules around it, as `peft`'s are. So every parameter keeps its name, and TP adds an
adapter's product to the projection's own before the one collective that both need.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from strategies import hooks
from strategies.blocks import output_dim

DOWN, UP = "lora_A", "lora_B"


@dataclass(frozen=True)
class Lora:
    rank: int
    alpha: float
    dropout: float
    targets: tuple[str, ...]
    """The projections, by their whole names."""

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    def attach(self, model: Any) -> None:
        """To a skeleton, all of whose own parameters are frozen by this."""
        model.requires_grad_(False)
        for projection in map(model.get_submodule, self.targets):
            dim, shape = output_dim(projection), projection.weight.shape
            for name, size in {
                DOWN: (self.rank, shape[1 - dim]),
                UP: (shape[dim], self.rank),
            }.items():
                setattr(projection, name, nn.Parameter(torch.empty(size, device="meta")))
            projection.lora = self
            hooks.replace_forward(projection, _adapted(projection))
        # Recompute, ZeRO and the pipeline all hang their work on the gradient of a layer's input.
        hooks.after(model.get_input_embeddings(), lambda found: found.requires_grad_().clone())


def is_adapter(name: str) -> bool:
    return name.endswith((DOWN, UP))


def with_adapter(projection: Any, inputs: Tensor, product: Tensor) -> Tensor:
    if not (lora := getattr(projection, "lora", None)):
        return product
    dropped = F.dropout(inputs, lora.dropout, projection.training)
    return product + F.linear(F.linear(dropped, projection.lora_A) * lora.scale, projection.lora_B)


def _adapted(projection: nn.Module) -> hooks.Change:
    forward = projection.forward
    return lambda inputs: with_adapter(projection, inputs, forward(inputs))
