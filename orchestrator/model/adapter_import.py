"""This module reads the adapter of `lora.load`, by letting `peft` add it to a meta model.

`peft` thus matches the targets and the patterns, and converts adapters that were saved for each
expert separately. The result is checked, and translated to our names and shapes.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from math import nan
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from orchestrator.model.adapter_config import FOLLOWED, MERGE_IT, read_fields
from orchestrator.model.adapter_export import ADAPTER_WEIGHTS, PEFT_PREFIX
from orchestrator.model.adapter_targets import (
    as_peft_sees,
    expert_weights,
    import_peft,
    is_tied,
    projections,
    vocabulary_modules,
)
from orchestrator.state.weight_files import read_errors
from strategies import UserError
from strategies.expert_adapters import factor_names
from strategies.lora import LORA_A, LORA_B, Lora
from strategies.meta_model import meta_model
from strategies.token_rows import ROWS

DEFAULT = "default"  # `peft` gives this name to a model's first adapter.


@dataclass
class LoadedAdapter:
    lora: Lora
    tensors: dict[str, Tensor] = field(default_factory=dict)
    """These are the trained tensors under our names. A tied one is there under both."""
    frozen: dict[str, Tensor] = field(default_factory=dict)
    """`peft` saves a resized embedding and head even if it has not trained them."""


def read_adapter(path: str, config: Any, folder: Path | None = None) -> LoadedAdapter:
    """Returns what the adapter trains. Given its `folder`, it reads the tensors too."""
    peft, fields, model = import_peft(), read_fields(path), meta_model(config)
    inner, prefix = as_peft_sees(model)
    supported, ends = {*projections(model), *expert_weights(model)}, vocabulary_modules(model)
    tied = list(ends) if is_tied(model) else []
    _check_token_ids(path, fields, model.get_input_embeddings().weight.shape[0])
    with _errors_of_peft(path, fields):
        followed = {name: fields[name] for name in FOLLOWED if fields.get(name) is not None}
        settings = peft.LoraConfig(**followed, init_lora_weights=False)
        with torch.device("meta"):
            wrapped = peft.PeftModel(inner, settings)
    parts = _parts(inner, prefix)
    adapter = LoadedAdapter(_describe(settings, parts))
    lora = adapter.lora
    if name := next((n for n in (*lora.targets, *lora.experts) if n not in supported), None):
        raise UserError(
            f"The adapter {path} has LoRA on {name}, but only the layers' projections and experts "
            f"can have it. {MERGE_IT}"
        )
    if name := next((name for name in lora.tokens if name not in ends), None):
        raise UserError(
            f"The adapter {path} trains rows of {name}, which is not supported. {MERGE_IT}"
        )
    if not lora.targets and not lora.experts:
        raise UserError(f"The adapter {path} has LoRA on no layer. {MERGE_IT}")
    if folder:
        stored = _load(path, fields, folder, wrapped, [n.removeprefix(prefix) for n in ends])
        adapter.tensors = dict(_tensors(parts))
        frozen = (name for name in ends if name not in lora.modules)
        adapter.frozen = {
            n: stored[key] for n in frozen if (key := n.removeprefix(prefix)) in stored
        }
    _check_stays_tied(path, adapter, tied)
    return adapter


def _check_token_ids(path: str, fields: dict[str, Any], vocabulary: int) -> None:
    given = fields.get("trainable_token_indices") or []
    for ids in given.values() if isinstance(given, dict) else [given]:
        is_valid = isinstance(ids, list) and all(type(id_) is int and id_ >= 0 for id_ in ids)
        if not is_valid or len(set(ids)) < len(ids):
            raise UserError(
                f"The trainable_token_indices of the adapter {path} are not distinct token ids. "
                "Download or copy its config again."
            )
        if max(ids, default=0) >= vocabulary:
            raise UserError(
                f"The adapter {path} trains token {max(ids)}, but the model has only "
                f"{vocabulary:,} tokens. Set model.tokenizer={path}, or model.new_tokens to the "
                "tokens that were added for it."
            )


def _misfit(path: str, fields: dict[str, Any], problem: str) -> UserError:
    base = fields.get("base_model_name_or_path")
    remedy = f"It was made for {base}. Check" if base else "Check"
    return UserError(
        f"The adapter {path} does not fit the model: {problem}. {remedy} model.path, and "
        "model.tokenizer if tokens were added for it."
    )


@contextmanager
def _errors_of_peft(path: str, fields: dict[str, Any]) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except KeyError as error:
        raise _misfit(path, fields, f"it lacks {error}") from None
    except Exception as error:  # `peft` does not validate the types of the fields.
        problem = " ".join(" ".join(str(error).splitlines()[:2]).split()).rstrip(".")
        raise _misfit(path, fields, f"{problem:.400}") from None


def _parts(inner: nn.Module, prefix: str) -> dict[str, Any]:
    """Returns the modules that `peft` has added, by our name of what each one trains."""
    layers, others = import_peft().tuners.lora.layer, import_peft().utils.other
    parts = {}
    for path, module in inner.named_modules():
        name = prefix + path.replace(".base_layer", "")
        if isinstance(module, layers.ParamWrapper):
            parts[f"{name}.{module.parameter_name}"] = module
        elif isinstance(module, layers.LoraLayer | others.AuxiliaryTrainingWrapper):
            parts[name] = module
    return parts


def _describe(settings: Any, parts: dict[str, Any]) -> Lora:
    adapters = {name: part for name, part in parts.items() if hasattr(type(part), "scale_layer")}
    experts = tuple(name for name, part in adapters.items() if "parameter_name" in vars(part))
    rows = {name: part for name, part in parts.items() if _has_child(part, "token_adapter")}
    ranks = {name: part.r[DEFAULT] for name, part in adapters.items()}
    alphas = {name: part.lora_alpha[DEFAULT] for name, part in adapters.items()}
    return Lora(
        settings.r,
        settings.lora_alpha,
        dropout=0.0,
        targets=tuple(name for name in adapters if name not in experts),
        experts=experts,
        modules=tuple(name for name in parts if name not in adapters and name not in rows),
        tokens={name: tuple(sorted(_ids(part))) for name, part in rows.items()},
        ranks={name: rank for name, rank in ranks.items() if rank != settings.r},
        alphas={name: alpha for name, alpha in alphas.items() if alpha != settings.lora_alpha},
        rslora=bool(settings.use_rslora),
    )


def _has_child(module: nn.Module, name: str) -> bool:
    return name in dict(module.named_children())


def _ids(part: Any) -> list[int]:
    return part.token_adapter.token_indices[DEFAULT]


def _load(
    path: str, fields: dict[str, Any], folder: Path, wrapped: Any, ends: list[str]
) -> dict[str, Tensor]:
    """Fills the adapter's parameters. Returns any whole weights that it has for the `ends`."""
    with read_errors(folder / ADAPTER_WEIGHTS):
        stored = load_file(folder / ADAPTER_WEIGHTS)
    trained = {name: p for name, p in wrapped.named_parameters() if p.requires_grad}
    for parameter in trained.values():  # A tensor that the file lacks then stays NaN.
        torch.utils.swap_tensors(parameter, nn.Parameter(torch.full(parameter.shape, nan)))
    with _errors_of_peft(path, fields):
        unexpected = import_peft().set_peft_model_state_dict(wrapped, stored).unexpected_keys
    inside = tuple(f"{PEFT_PREFIX}{name}." for name in ends)
    if name := next((name for name in unexpected if not name.startswith(inside)), None):
        raise _misfit(path, fields, f"the model has no place for its {_shown(name)}")
    if name := next((name for name, p in trained.items() if not p.isfinite().all()), None):
        raise _misfit(path, fields, f"its {_shown(name)} is missing or not finite")
    keys = ("weight", "token_adapter.base_layer.weight")
    found = ((name, f"{PEFT_PREFIX}{name}.{key}") for name in ends for key in keys)
    return {name: stored[key] for name, key in found if key in stored}


def _shown(name: str) -> str:
    return name.removeprefix(PEFT_PREFIX).replace(f".{DEFAULT}", "")


def _tensors(parts: dict[str, Any]) -> Iterator[tuple[str, Tensor]]:
    for name, part in parts.items():
        if _has_child(part, "token_adapter"):
            values = part.token_adapter.trainable_tokens_delta[DEFAULT]
            yield f"{name}.{ROWS}", values[torch.tensor(_ids(part)).argsort()]
        elif _has_child(part, "modules_to_save"):
            yield from part.modules_to_save[DEFAULT].state_dict(prefix=f"{name}.").items()
        elif "parameter_name" in vars(part):
            lora_a = part.lora_A[DEFAULT].weight.unflatten(0, (part.num_experts, -1))
            lora_b = part.lora_B[DEFAULT].weight.unflatten(1, (-1, part.num_experts))
            yield from zip(factor_names(name), (lora_a, lora_b.permute(2, 0, 1)), strict=True)
        else:
            yield f"{name}.{LORA_A}", part.lora_A[DEFAULT].weight
            yield f"{name}.{LORA_B}", part.lora_B[DEFAULT].weight


def _check_stays_tied(path: str, adapter: LoadedAdapter, tied: list[str]) -> None:
    """Refuses an adapter for which `peft` has trained a tied embedding and head separately."""
    lora, tensors = adapter.lora, adapter.tensors
    kinds = {(name in lora.modules, tuple(lora.tokens.get(name, ()))) for name in tied}
    weights = [tensors[f"{name}.weight"] for name in tied if f"{name}.weight" in tensors]
    if len(kinds) > 1 or (len(weights) == 2 and not torch.equal(*weights)):
        raise UserError(
            f"The adapter {path} has trained the embedding and the head separately, but the model "
            "ties them. Set model.config.tie_word_embeddings=false."
        )
