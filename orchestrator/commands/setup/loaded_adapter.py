"""This module keeps a run's copy of the adapter of `lora.load`, which the workers start from.

The copy has our names and shapes, so the workers need no `peft`. With it, and with the description
in run.json, a run resumes even if the original is changed or gone.
"""

import json
import zlib
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path

import torch
from torch import Tensor

from orchestrator.config.schema import Config
from orchestrator.model.adapter_config import fetch_adapter
from orchestrator.model.adapter_import import LoadedAdapter, read_adapter
from orchestrator.model.adapter_targets import vocabulary_modules
from orchestrator.model.adapters import find_adapters
from orchestrator.model.loading import Model
from orchestrator.record.folder import INPUTS, RunFolder
from orchestrator.state.export import save_tensors
from orchestrator.state.initial_weights import LOADED_ADAPTER, InitialWeights
from orchestrator.state.shards import MODEL, TensorShard
from orchestrator.state.weight_files import read_errors
from strategies import UserError
from strategies.lora import Lora
from strategies.meta_model import meta_model
from strategies.token_rows import ROWS

COPY = f"{INPUTS}/lora.load"
BF16_ROUNDING = 2**-7


def lora_of(config: Config, model: Model, folder: RunFolder, saved: list[str]) -> Lora | None:
    """Returns what the run trains. `saved` has the names of the tensors in its checkpoints."""
    if folder.saved_config and "lora" in folder.metadata:
        return Lora(**folder.metadata["lora"])
    return find_adapters(config.lora, model.config, saved)


def with_loaded_adapter(
    initial: InitialWeights, config: Config, model: Model, folder: RunFolder
) -> InitialWeights:
    """Makes the copy unless the run has it intact, and returns weights that start from it."""
    if not (path := config.lora.load):
        return initial
    assert initial.lora
    file = folder.path / COPY / LOADED_ADAPTER
    expected = folder.metadata.get("lora_checksum") if folder.saved_config else None
    if expected is not None and folder.remote:
        folder.remote.fetch(COPY)
    if expected is None or _checksum(file) != expected:
        source = fetch_adapter(path)
        _check_tokens(source / "tokenizer.json", model, path)
        tensors = dict(_start_values(read_adapter(path, model.config, source), initial, path))
        with folder.replacing(COPY) as staging_dir:
            save_tensors(tensors, staging_dir / LOADED_ADAPTER)
            if expected not in (None, found := _checksum(staging_dir / LOADED_ADAPTER)):
                raise UserError(
                    f"{folder.uri / COPY} is missing or damaged, and {path} has changed since the "
                    "run began. Put either one back."
                )
        folder.metadata |= {"lora": asdict(initial.lora), "lora_checksum": found}
    return replace(initial, adapter=file.parent)


def _checksum(file: Path) -> int | None:
    return zlib.crc32(file.read_bytes()) if file.is_file() else None


def _check_tokens(file: Path, model: Model, path: str) -> None:
    """Refuses a tokenizer that lacks a token which was added for the adapter."""
    if not file.is_file() or not (tokenizer := getattr(model.tokenizer, "hf_tokenizer", None)):
        return
    with read_errors(file):
        added = json.loads(file.read_bytes()).get("added_tokens") or []
    vocabulary = tokenizer.get_vocab()
    for token in added:
        if vocabulary.get(token["content"]) != token["id"]:
            raise UserError(
                f"The adapter {path} has {token['content']} as token {token['id']}, and the run's "
                f"tokenizer does not. Set model.tokenizer={path}."
            )


def _start_values(
    adapter: LoadedAdapter, initial: InitialWeights, path: str
) -> Iterator[tuple[str, Tensor]]:
    """Yields the adapter's values for what the run trains, which may be more than it trained."""
    lora, model, tensors = initial.lora, meta_model(initial.model), dict(adapter.tensors)
    assert lora
    ends, base = vocabulary_modules(model), initial.open()
    first_name = {module.weight: name for name, module in reversed(ends.items())}
    for name, module in ends.items():
        if name not in adapter.frozen and name not in adapter.lora.tokens:
            continue
        weight = torch.empty(module.weight.shape)
        base.load_into(TensorShard.whole(f"{MODEL}{first_name[module.weight]}.weight", weight))
        stored, trained = adapter.frozen.get(name, weight), list(lora.tokens.get(name, ()))
        if stored.shape != weight.shape:
            raise UserError(
                f"The adapter {path} has {name} as {tuple(stored.shape)}, and the model has "
                f"{tuple(weight.shape)}. Check model.path, or set model.tokenizer={path}."
            )
        if name not in lora.modules and stored is not weight:
            is_same = torch.isclose(stored.float(), weight, BF16_ROUNDING, 1e-6).all(1)
            is_same[trained] = True
            if not is_same.all():
                raise UserError(
                    f"The adapter {path} has a {name} whose frozen rows are not the model's. Check "
                    f"model.path, or add {name.rpartition('.')[2]} to lora.train_also."
                )
        weight = stored.float()
        if ids := list(adapter.lora.tokens.get(name, ())):
            weight[ids] = tensors.pop(f"{name}.{ROWS}")
        if name in lora.modules:
            tensors[f"{name}.weight"] = weight
        elif trained:
            tensors[f"{name}.{ROWS}"] = weight[trained]
    lora.attach(model)
    for name, _ in (*model.named_parameters(), *model.named_buffers()):
        if name in tensors:
            yield MODEL + name, tensors[name].detach().contiguous()
