"""Writing a model as `transformers` loads it, one file's worth of tensors in memory at a time."""

import copy
import json
import re
from contextlib import suppress
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from orchestrator.state.boxes import MODEL, Box, Source
from orchestrator.state.pretrained import INDEX, SINGLE_FILE
from strategies.skeleton import find_layers, skeleton, unit_of

FILE_BYTES = 2 * 2**30


def export(
    config: Any, source: Source, dtype: torch.dtype, folder: Path, file_bytes: int = FILE_BYTES
) -> None:
    model = skeleton(config)
    once = dict(model.named_parameters()) | dict(model.named_buffers())  # without tied twins
    in_fp32 = model._get_dtype_plan(dtype) if isinstance(model, PreTrainedModel) else {}

    def is_rounded(name: str) -> bool:
        is_kept = any(re.search(pattern.replace("*", ".*"), name) for pattern in in_fp32)
        return isinstance(once[name], torch.nn.Parameter) and not is_kept

    tensors = {
        name: tensor.to("meta", dtype if is_rounded(name) else None)
        for name, tensor in model.state_dict().items()
        if name in once
    }
    files = _share_out(tensors, find_layers(model)[0], file_bytes)
    as_in_files = getattr(model, "as_in_files", partial(revert_weight_conversion, model))
    weight_map: dict[str, str] = {}
    for number, names in enumerate(files, 1):
        filled = {name: torch.empty_like(tensors[name], device="cpu") for name in names}
        for name, tensor in filled.items():
            source.fill(Box.whole(MODEL + name, tensor))
        file = f"model-{number:05d}-of-{len(files):05d}.safetensors" if files[1:] else SINGLE_FILE
        dense = {name: tensor.contiguous() for name, tensor in as_in_files(filled).items()}
        save_tensors(dense, folder / file)
        weight_map |= dict.fromkeys(dense, file)
    if len(files) > 1:
        metadata = {"total_size": sum(tensor.nbytes for tensor in tensors.values())}
        index = {"metadata": metadata, "weight_map": weight_map}
        (folder / INDEX).write_text(json.dumps(index, indent=2))
    inner = model.get_decoder() if hasattr(model, "as_in_files") else model
    if isinstance(inner, PreTrainedModel):
        # Of some multimodal configs, `transformers` builds the text part alone.
        own = config if type(inner.config) is type(config) else config.get_text_config()
        _save_config(own if inner is model else inner.config, inner, dtype, folder)


def save_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    """For all who may read its folder. `safetensors` would leave it to its owner alone."""
    save_file(tensors, path, metadata={"format": "pt"})
    with suppress(OSError):  # a mounted bucket has no modes
        path.chmod(path.parent.stat().st_mode & 0o666)


def _save_config(config: Any, model: Any, dtype: torch.dtype, folder: Path) -> None:
    saved = copy.deepcopy(config)
    saved.dtype, saved.architectures = dtype, [type(model).__name__]
    for part in filter(None, (getattr(saved, name) for name in saved.sub_configs)):
        part.dtype = dtype
    saved.save_pretrained(folder)


def _share_out(tensors: dict[str, Tensor], layers: str, file_bytes: int) -> list[list[str]]:
    """A layer stays in one file, because its tensors may be joined or split on the way there."""
    files: list[list[str]] = []
    room = 0
    for _, group in groupby(tensors, key=lambda name: unit_of(name, layers)):
        names = list(group)
        size = sum(tensors[name].nbytes for name in names)
        if size > room or not files:
            files.append([])
            room = file_bytes
        files[-1] += names
        room -= size
    return files
