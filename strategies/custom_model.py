"""This module declares the base classes for models that are not built into `transformers`."""

from typing import Any

from torch import Tensor, nn


class FactoryConfig:
    """A config with this mixin builds its model with `make_model`, not `AutoModelForCausalLM`."""

    has_fixed_sizes = False  # If true, no field sets the sizes, so no tiny copy can be built.

    def make_model(self) -> Any:
        raise NotImplementedError


class ModelWrapper(nn.Module):
    """A wrapper gives an `nn.Module` the `transformers` interface. Frozen weights stay frozen."""

    def as_in_files(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Returns the tensors under the names that they have in the wrapped module."""
        raise NotImplementedError
