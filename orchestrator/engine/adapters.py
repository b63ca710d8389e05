"""What `peft` decides and reads: which projections get an adapter, and the saved adapter."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from orchestrator.config.schema import LoraConfig
from orchestrator.state.boxes import MODEL, Box, Source
from orchestrator.state.export import save_tensors
from strategies import UserError
from strategies.expert import find_experts
from strategies.linear import PROJECTIONS
from strategies.lora import DOWN, Lora, is_adapter
from strategies.skeleton import find_layers, skeleton

EVERY_PROJECTION = "all-linear"


def find_adapters(wanted: LoraConfig, config: Any, saved: Sequence[str] = ()) -> Lora | None:
    """A run keeps the adapters that it has `saved`, whatever would be chosen today."""
    if not wanted.rank:
        return None
    ours = (name for name in saved if name.startswith(MODEL) and name.endswith(DOWN))
    targets = tuple(name.removeprefix(MODEL).removesuffix(f".{DOWN}") for name in ours)
    alpha = 2.0 * wanted.rank if wanted.alpha == "auto" else wanted.alpha
    return Lora(wanted.rank, alpha, wanted.dropout, targets or _choose(wanted, config))


def _choose(wanted: LoraConfig, config: Any) -> tuple[str, ...]:
    model = skeleton(config)
    path, layers = find_layers(model)
    known = [n for n, m in layers.named_modules(prefix=path) if _takes_one(model, n, m)]
    names = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in known)) or "none"
    # A lone name is a name here. To peft, any lone string is a pattern.
    targets = [wanted.targets] if str(wanted.targets).isidentifier() else wanted.targets
    matches = _peft().tuners.tuners_utils.check_target_module_exists
    chosen = set(known)
    if targets != EVERY_PROJECTION:
        chosen = set()
        for target in [targets] if isinstance(targets, str) else ([name] for name in targets):
            try:
                peft_config = _peft().LoraConfig(target_modules=target)
                found = {name for name in known if matches(peft_config, name)}
            except Exception as error:
                raise UserError(f"lora.targets={target} is not a pattern: {error}.") from None
            if not found:
                shown = target if isinstance(target, str) else target[0]
                raise UserError(
                    f"lora.targets has {shown}, which is none of a layer's projections: {names}."
                )
            chosen |= found
    if not chosen:
        raise UserError("The model's layers have no linear projection. Set lora.rank=0.")
    return tuple(filter(chosen.__contains__, known))


def save_adapter(
    lora: Lora, config: Any, source: Source, folder: Path, base: str | None, revision: str | None
) -> None:
    model = skeleton(config)
    lora.attach(model)
    tensors = {n: torch.empty(p.shape) for n, p in model.named_parameters() if is_adapter(n)}
    for name, tensor in tensors.items():
        source.fill(Box.whole(MODEL + name, tensor))
    tensors = getattr(model, "as_in_files", dict)(tensors)
    named = {f"base_model.model.{name}.weight": tensor for name, tensor in tensors.items()}
    save_tensors(named, folder / "adapter_model.safetensors")
    with warnings.catch_warnings(action="ignore"):
        _peft().LoraConfig(
            task_type=None if hasattr(model, "as_in_files") else "CAUSAL_LM",
            base_model_name_or_path=base,
            revision=revision,
            r=lora.rank,
            lora_alpha=int(lora.alpha) if lora.alpha.is_integer() else lora.alpha,
            lora_dropout=lora.dropout,
            target_modules=_briefly(model, lora.targets, [n.rpartition(".")[0] for n in tensors]),
            fan_in_fan_out=not isinstance(model.get_submodule(lora.targets[0]), torch.nn.Linear),
            inference_mode=True,
        ).save_pretrained(str(folder))


def _takes_one(model: Any, name: str, module: Any) -> bool:
    """A router may be a linear layer that returns its choices. Mamba's kernels skip some calls."""
    if not isinstance(module, PROJECTIONS) or type(module).__name__.endswith("Router"):
        return False
    refuse_for_mamba = _peft().tuners.tuners_utils._check_lora_target_modules_mamba
    try:
        refuse_for_mamba(_peft().LoraConfig(), model, name.rpartition(".")[2])
    except ValueError:
        return False
    return True


def _briefly(model: Any, targets: Sequence[str], in_files: list[str]) -> list[str]:
    """By their last names, which servers expect, unless `peft` would take those for more."""
    endings = {name.rpartition(".")[2] for name in targets}
    alike = [name for name, _ in model.named_modules() if name.rpartition(".")[2] in endings]
    may_mean_experts = find_experts(model) and endings & {"gate_proj", "up_proj", "down_proj"}
    return sorted(set(in_files) if may_mean_experts or len(alike) > len(targets) else endings)


def _peft() -> Any:
    try:
        import peft
    except ImportError:
        raise UserError("LoRA needs peft. Install it with: pip install peft") from None
    return peft
