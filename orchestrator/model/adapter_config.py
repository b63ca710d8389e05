"""This module finds the files of `lora.load`, and checks each field of the adapter's config."""

import json
from pathlib import Path
from typing import Any

from orchestrator.config.values import build
from orchestrator.model.adapter_export import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from orchestrator.model.hub import fetch
from strategies import UserError

FOLLOWED = {
    *("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "fan_in_fan_out"),
    *("target_modules", "target_parameters", "exclude_modules"),
    *("layers_to_transform", "layers_pattern"),
    *("modules_to_save", "trainable_token_indices", "ensure_weight_tying"),
}
"""Only these fields reach `peft`. Some of the others would make it import a module."""
WITHOUT_EFFECT = {
    *("base_model_name_or_path", "revision", "auto_mapping", "peft_version", "inference_mode"),
    *("lora_dropout", "eva_config", "megatron_core", "qalora_group_size", "runtime_config"),
}
"""These fields do not change what a saved adapter computes."""
PLAIN_VALUES: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM",),
    "bias": ("none",),
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),  # The others change the base.
}
MERGE_IT = "Merge it into its base model with peft's merge_and_unload, and set model.path to that."


def read_fields(path: str) -> dict[str, Any]:
    """Returns the adapter's config. It refuses a field that asks for more than plain LoRA."""
    file = fetch("lora.load", path, [ADAPTER_CONFIG], None) / ADAPTER_CONFIG
    if not file.is_file():
        inner = Path(path) / "adapter"
        remedy = inner if (inner / ADAPTER_CONFIG).is_file() else "the folder of a peft adapter"
        raise UserError(f"{path} has no {ADAPTER_CONFIG}. Set lora.load to {remedy}.")
    try:
        fields = json.loads(file.read_bytes())
        if not isinstance(fields, dict) or "peft_type" not in fields:
            raise ValueError("it has no peft_type")
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {file}: {error}. Download or copy it again.") from None
    for name, value in fields.items():
        is_known = name in FOLLOWED | WITHOUT_EFFECT or value in PLAIN_VALUES.get(name, ())
        if value and not is_known:
            remedy = "Choose a LoRA adapter for a causal language model."
            raise UserError(
                f"The adapter {path} has {name}={json.dumps(value):.60}, which is not supported. "
                + (remedy if name in ("peft_type", "task_type") else MERGE_IT)
            )
    _check_sizes(path, fields)
    return fields


def _check_sizes(path: str, fields: dict[str, Any]) -> None:
    """Refuses a rank or an alpha that the keys of the same meaning would refuse."""
    for key, name in (("rank", "r"), ("alpha", "lora_alpha")):
        pattern = fields.get(f"{key}_pattern")
        for value in (
            fields.get(name, 1),
            *(pattern.values() if isinstance(pattern, dict) else ()),
        ):
            try:
                build({f"lora.{key}": value})
            except UserError as error:
                raise UserError(f"The config of the adapter {path} is not valid: {error}") from None


def fetch_adapter(path: str) -> Path:
    """Returns a folder with the adapter's weights, and its tokenizer.json if it has one."""
    folder = fetch(
        "lora.load", path, [ADAPTER_CONFIG, f"{ADAPTER_WEIGHTS}*", "tokenizer.json"], None
    )
    if not (folder / ADAPTER_WEIGHTS).is_file():
        raise UserError(
            f"{path} has no {ADAPTER_WEIGHTS}, and other formats are not read because a pickle can "
            "run code. Save the adapter again with peft's save_pretrained."
        )
    return folder
