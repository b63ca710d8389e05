"""This module imports a user's custom model or function, and wraps the model for the engine."""

import inspect
import pkgutil
import warnings
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from strategies import UserError
from strategies.custom_model import FactoryConfig, ModelWrapper
from strategies.meta_model import meta_model

PREFIX = "own.0."
"""The prefix of a custom model's tensor names in checkpoints. It comes from `CustomModel.own`."""


def import_object(key: str, path: str) -> Callable[..., Any]:
    """Imports the callable at `path`. Error messages name `key`, the config key that gave it."""
    try:
        found = pkgutil.resolve_name(path)
    except Exception as error:  # The user's module may raise anything.
        raise UserError(
            f"Cannot import {key}={path} ({type(error).__name__}: {error}). Give MODULE:NAME, "
            "with a module that every node can import."
        ) from None
    if not callable(found):
        raise UserError(f"{key}={path} is a {type(found).__name__}, and not a function.")
    return found


class CustomConfig(PreTrainedConfig, FactoryConfig):  # type: ignore[misc]
    """This class is the `transformers` config of a model that `model.factory` builds."""

    model_type = "own"
    has_fixed_sizes = True
    factory: str = ""
    vocab_size: int = 0
    hidden_size: int = 0
    max_position_embeddings: int | None = None

    def make_model(self) -> "CustomModel":
        # A factory that loads weights causes warnings when it runs on the meta device.
        with warnings.catch_warnings(action="ignore"):
            return CustomModel(self, import_object("model.factory", self.factory)())


class CustomModel(ModelWrapper):
    """This class gives any module the methods of a `transformers` model that the engine calls."""

    def __init__(self, config: CustomConfig, module: Any) -> None:
        super().__init__()
        if not isinstance(module, nn.Module):
            raise UserError(f"model.factory gave a {type(module).__name__}, not a torch.nn.Module.")
        self.config = config
        # If the module has no list of layers, the engine treats this list as its single layer.
        self.own = nn.ModuleList([module.float()])
        self._accepted = inspect.signature(module.forward).parameters.keys()

    def forward(self, input_ids: Tensor, **kwargs: Any) -> SimpleNamespace:
        accepted = {name: value for name, value in kwargs.items() if name in self._accepted}
        output = self.own[0](input_ids, **accepted)
        logits = output[0] if isinstance(output, tuple) else getattr(output, "logits", output)
        return SimpleNamespace(logits=logits)

    def get_decoder(self) -> nn.Module:
        return self.own[0]

    def get_input_embeddings(self) -> nn.Module:
        """Returns the embedding whose number of rows is closest to the vocabulary size."""
        found = [module for module in self.modules() if isinstance(module, nn.Embedding)]
        if not found:
            raise UserError("The model of model.factory needs a torch.nn.Embedding for its tokens.")
        return min(found, key=lambda one: abs(one.num_embeddings - self.config.vocab_size))

    def get_output_embeddings(self) -> nn.Module | None:
        heads = [m for m in self.modules() if isinstance(m, nn.Linear)]
        return next((m for m in reversed(heads) if m.out_features == self.config.vocab_size), None)

    def as_in_files(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return {name.removeprefix(PREFIX): tensor for name, tensor in tensors.items()}


def custom_config(factory: str) -> CustomConfig:
    """Returns the factory's config. It builds the model once, to read its sizes and test it."""
    config = CustomConfig(factory=factory)
    try:
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            model = config.make_model()
            logits = model(torch.zeros(1, 2, dtype=torch.long)).logits
    except UserError:
        raise
    except Exception as error:
        raise UserError(
            f"model.factory={factory} must take no argument, and give a module whose forward takes "
            f"token ids as [rows, tokens]. It raised {type(error).__name__}: {error}"
        ) from None
    if not isinstance(logits, Tensor) or logits.shape[:-1] != (1, 2):
        raise UserError(f"The model of {factory} must return logits as [rows, tokens, vocabulary].")
    buffers, saved = dict(model.named_buffers()), model.state_dict()
    for name, buffer in meta_model(config).named_buffers():
        if name not in saved and not torch.equal(buffer, buffers[name]):
            raise UserError(
                f"The buffer {name.removeprefix(PREFIX)} is random, so it must be persistent."
            )
    config.vocab_size = logits.shape[-1]
    embedding_rows, hidden_size = model.get_input_embeddings().weight.shape  # type: ignore[misc]
    config.vocab_size, config.hidden_size = min(logits.shape[-1], embedding_rows), hidden_size
    inner = getattr(model.own[0], "config", None)
    config.max_position_embeddings = getattr(inner, "max_position_embeddings", None)
    return config
