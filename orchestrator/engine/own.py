"""A user's own model and loss, found by their import paths."""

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
from strategies.skeleton import skeleton

PREFIX = "own.0."


def imported(key: str, path: str) -> Callable[..., Any]:
    try:
        found = pkgutil.resolve_name(path)
    except Exception as error:  # the user's module may raise anything
        raise UserError(
            f"Cannot import {key}={path} ({type(error).__name__}: {error}). Give MODULE:NAME, "
            "with a module that every node can import."
        ) from None
    if not callable(found):
        raise UserError(f"{key}={path} is a {type(found).__name__}, and not a function.")
    return found


class OwnConfig(PreTrainedConfig):  # type: ignore[misc]
    """Takes the place of a family's config."""

    model_type = "own"
    has_fixed_sizes = True
    factory: str = ""
    vocab_size: int = 0
    hidden_size: int = 0
    max_position_embeddings: int | None = None

    def make_model(self) -> "OwnModel":
        with warnings.catch_warnings(action="ignore"):  # of weights that it loads into a skeleton
            return OwnModel(self, imported("model.factory", self.factory)())


class OwnModel(nn.Module):
    """Gives any module what the engine asks of a `transformers` model."""

    _supports_sdpa = _supports_attention_backend = False
    keeps_frozen = True

    def __init__(self, config: OwnConfig, module: Any) -> None:
        super().__init__()
        if not isinstance(module, nn.Module):
            raise UserError(f"model.factory gave a {type(module).__name__}, not a torch.nn.Module.")
        self.config = config
        self.own = nn.ModuleList([module.float()])  # its one layer, if it has no list of them
        self._takes = inspect.signature(module.forward).parameters.keys()

    def forward(self, input_ids: Tensor, **offered: Any) -> SimpleNamespace:
        output = self.own[0](input_ids, **{k: v for k, v in offered.items() if k in self._takes})
        logits = output[0] if isinstance(output, tuple) else getattr(output, "logits", output)
        return SimpleNamespace(logits=logits)

    def get_decoder(self) -> nn.Module:
        return self.own[0]

    def get_input_embeddings(self) -> nn.Module:
        """Of several, the nearest in size to the vocabulary."""
        found = [module for module in self.modules() if isinstance(module, nn.Embedding)]
        if not found:
            raise UserError("The model of model.factory needs a torch.nn.Embedding for its tokens.")
        return min(found, key=lambda one: abs(one.num_embeddings - self.config.vocab_size))

    def get_output_embeddings(self) -> nn.Module | None:
        heads = [m for m in self.modules() if isinstance(m, nn.Linear)]
        return next((m for m in reversed(heads) if m.out_features == self.config.vocab_size), None)

    @staticmethod
    def as_in_files(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return {name.removeprefix(PREFIX): tensor for name, tensor in tensors.items()}


def own_config(factory: str) -> OwnConfig:
    """Makes the model once, to see its sizes and that it runs."""
    config = OwnConfig(factory=factory)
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
    for name, buffer in skeleton(config).named_buffers():
        if name not in saved and not torch.equal(buffer, buffers[name]):
            raise UserError(
                f"The buffer {name.removeprefix(PREFIX)} is random, so it must be persistent."
            )
    config.vocab_size = logits.shape[-1]
    words, width = model.get_input_embeddings().weight.shape  # type: ignore[misc]
    config.vocab_size, config.hidden_size = min(logits.shape[-1], words), width
    inner = getattr(model.own[0], "config", None)
    config.max_position_embeddings = getattr(inner, "max_position_embeddings", None)
    return config
