"""This module edits a saved model's files, and exports a model without training it."""

import json

import torch
from safetensors.torch import load_file, save_file

from orchestrator.config.values import build
from orchestrator.data.tokenizer import ByteTokenizer
from orchestrator.model.export import write_model
from orchestrator.model.loading import find_model
from orchestrator.state.checkpoint import write_single_process
from orchestrator.state.checkpoint_dir import LocalCheckpointDir
from orchestrator.state.initial_weights import InitialWeights
from orchestrator.state.manifest import TrainState
from orchestrator.state.shards import MODEL, TensorShard
from strategies.meta_model import meta_model


def fields_of(folder, name="config.json"):
    return json.loads((folder / name).read_bytes())


def edit_fields(folder, name="config.json", /, *, without=(), **changes):
    fields = {n: v for n, v in fields_of(folder, name).items() if n not in without}
    (folder / name).write_text(json.dumps(fields | changes))


def tensors_of(folder):
    return {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}


def edit_tensors(folder, changes):
    """Adds or replaces tensors, and removes those that are given as None."""
    tensors = {name: t for name, t in (tensors_of(folder) | changes).items() if t is not None}
    save_file(tensors, folder / "model.safetensors")


def save_tokenizer(folder, **special_tokens):
    tokenizer = ByteTokenizer().hf_tokenizer
    tokenizer.add_special_tokens(special_tokens)
    tokenizer.save_pretrained(folder)
    return folder


def found(path, keys=None):
    """Returns the config, the model and the initial weights of a run on the model in `path`."""
    config = build({"model.path": path and str(path), "data.seq_len": 24} | (keys or {}))
    model = find_model(config.model)
    return config, model, InitialWeights(model.config, path if model.pretrained else None, 0)


def export_untrained(folder, path, keys=None, precision="fp32", before=None, **options):
    """Exports a checkpoint of the initial weights into `folder`, after calling `before`."""
    _, model, initial = found(path, keys)
    source, module = initial.open(), meta_model(model.config)
    state = dict(module.named_parameters()) | dict(module.named_buffers())
    state = {name: state[name] for name in state.keys() & module.state_dict().keys()}
    shards = [TensorShard.whole(MODEL + name, torch.zeros(t.shape)) for name, t in state.items()]
    for shard in shards:
        source.load_into(shard)
    checkpoints = LocalCheckpointDir.at(f"{folder}-checkpoints")
    write_single_process(staging_dir := checkpoints.staging_dir(1, ""), shards)
    checkpoint = checkpoints.commit(staging_dir, TrainState(step=1))
    if before:
        before()
    folder.mkdir()
    write_model(model, initial, checkpoint, precision, folder, **{"for_chat": False} | options)
    return folder
