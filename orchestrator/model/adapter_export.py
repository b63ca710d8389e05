"""This module saves what a LoRA run has trained, as an adapter in the format of `peft`."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from orchestrator.model.adapter_targets import as_peft_sees, is_tied, vocabulary_modules
from orchestrator.state.export import save_tensors
from orchestrator.state.shards import MODEL, ShardSource, TensorShard
from strategies.expert_adapters import factor_names
from strategies.lora import LORA_A, LORA_B, Lora
from strategies.meta_model import meta_model
from strategies.parallel.expert import find_experts
from strategies.text_part import is_only_multimodal
from strategies.token_rows import ROWS

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
PEFT_PREFIX = "base_model.model."


def save_adapter(
    lora: Lora,
    config: Any,
    source: ShardSource,
    folder: Path,
    base: str | None,
    revision: str | None,
) -> None:
    model = meta_model(config)
    lora.attach(model)
    prefix = as_peft_sees(model)[1]
    tensors = {PEFT_PREFIX + n.removeprefix(prefix): t for n, t in _tensors(lora, model, source)}
    save_tensors(tensors, folder / ADAPTER_WEIGHTS)
    # `peft` would save all of its fields, and an older `peft` rejects those that it does not know.
    fields = {
        "peft_type": "LORA",
        "task_type": None if prefix else "CAUSAL_LM",
        "base_model_name_or_path": base,
        "revision": revision,
        **_settings(lora, model, is_part=is_only_multimodal(config)),
        "bias": "none",
        "inference_mode": True,
    }
    (folder / ADAPTER_CONFIG).write_text(json.dumps(fields, indent=2) + "\n")


def _tensors(lora: Lora, model: Any, source: ShardSource) -> Iterator[tuple[str, Tensor]]:
    """Yields each trained tensor, with the name and the shape that it has in `peft`."""
    state = model.state_dict(keep_vars=True)
    first_name = {tensor: name for name, tensor in reversed(state.items())}

    def read(name: str) -> Tensor:
        like = state[name]
        tensor = torch.empty(like.shape) if like.is_meta else like.clone()
        source.load_into(TensorShard.whole(MODEL + first_name[like], tensor))
        return tensor

    for name in (f"{target}.{factor}" for target in lora.targets for factor in (LORA_A, LORA_B)):
        yield f"{name}.weight", read(name)
    for path in dict.fromkeys(name.rpartition(".")[0] for name in lora.experts):
        own = model.get_submodule(path).named_parameters(recurse=False)
        weights = [f"{path}.{name}" for name, _ in own if f"{path}.{name}" in lora.experts]
        # `peft` wraps the module once for each weight, so the last weight's wrapper is outermost.
        for depth, weight in enumerate(reversed(weights)):
            lora_a, lora_b = map(read, factor_names(weight))
            wrapper = path + ".base_layer" * depth
            yield f"{wrapper}.{LORA_A}.weight", lora_a.flatten(0, 1)
            yield f"{wrapper}.{LORA_B}.weight", lora_b.permute(1, 2, 0).flatten(1).contiguous()
    inside = tuple(f"{module}." for module in lora.modules)
    yield from ((name, read(name)) for name in state if name.startswith(inside))
    for name in _with_own_rows(lora, model):
        yield f"{name}.token_adapter.trainable_tokens_delta", read(f"{name}.{ROWS}")


def _with_own_rows(lora: Lora, model: Any) -> list[str]:
    """Returns the modules with trained rows, without a tied head, which `peft` adds itself."""
    return list(lora.tokens)[: 1 if is_tied(model) else None]


def _settings(lora: Lora, model: Any, *, is_part: bool) -> dict[str, Any]:
    """Returns the fields that describe the adapter. With `is_part`, `model` lacks a tower."""
    prefix = as_peft_sees(model)[1]

    def names(full: Sequence[str], *, may_shorten: bool) -> list[str]:
        """Returns names like `q_proj`, as inference servers expect, or full paths if ambiguous."""
        short = {name.rpartition(".")[2] for name in full}
        matched = sum(name.rpartition(".")[2] in short for name, _ in model.named_modules())
        is_clear = may_shorten and not is_part and matched == len(full)
        return sorted(short if is_clear else (name.removeprefix(prefix) for name in full))

    is_like_experts = any(
        n.endswith((".gate_proj", ".up_proj", ".down_proj")) for n in lora.targets
    )
    may_mean_experts = bool(find_experts(model)) and is_like_experts
    first = model.get_submodule(lora.targets[0]) if lora.targets else None
    has_whole_embedding = any(name in lora.modules for name in vocabulary_modules(model))
    rows = {name.removeprefix(prefix): lora.tokens[name] for name in _with_own_rows(lora, model)}
    only_if_used = {
        "target_parameters": names(lora.experts, may_shorten=False),
        "trainable_token_indices": rows,
        "ensure_weight_tying": has_whole_embedding and is_tied(model),
        "rank_pattern": {name.removeprefix(prefix): n for name, n in lora.ranks.items()},
        "alpha_pattern": {name.removeprefix(prefix): n for name, n in lora.alphas.items()},
        "use_rslora": lora.rslora,
    }
    return {
        "r": lora.rank,
        "lora_alpha": int(lora.alpha) if float(lora.alpha).is_integer() else lora.alpha,
        "lora_dropout": lora.dropout,
        "target_modules": names(lora.targets, may_shorten=not may_mean_experts),
        "fan_in_fan_out": first is not None and not isinstance(first, torch.nn.Linear),
        "modules_to_save": names(lora.modules, may_shorten=True) or None,
        **{name: value for name, value in only_if_used.items() if value},
    }
