"""This module loads a model that ships with its code, under `model.trust_remote_code=true`."""

import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from strategies.custom_model import FactoryConfig
from strategies.transformers_internals import NO_AUTO_CLASS, model_from_config

MODEL_CLASS = "AutoModelForCausalLM"


def remote_config(folder: Path) -> Any:
    """Returns the model's config. Pickling it also sends the model's code, for the workers."""
    config = AutoConfig.from_pretrained(folder, trust_remote_code=True)
    if MODEL_CLASS not in getattr(config, "auto_map", {}):
        return config
    code = tuple(sorted((file.name, file.read_bytes()) for file in folder.glob("*.py")))
    return _rebuild_config(code, config.to_json_string(use_diff=False), vars(config))


def _rebuild_config(code: tuple[tuple[str, bytes], ...], fields: str, state: dict[str, Any]) -> Any:
    config: Any = object.__new__(_config_class(code, fields))
    vars(config).update(state)
    return config


@cache
def _config_class(code: tuple[tuple[str, bytes], ...], fields: str) -> type:
    """Builds the config class from source files, because other nodes lack the model's folder."""
    with tempfile.TemporaryDirectory() as name:
        for file, content in (*code, ("config.json", fields.encode())):
            Path(name, file).write_bytes(content)
        config = AutoConfig.from_pretrained(name, trust_remote_code=True)
        model_class: Any = get_class_from_dynamic_module(config.auto_map[MODEL_CLASS], name)
    methods = {
        **NO_AUTO_CLASS,  # Otherwise, saving the config would copy this file as the model's code.
        "make_model": lambda self: model_from_config(model_class, self, torch.float32),
        "__reduce__": lambda self: (_rebuild_config, (code, fields, vars(self))),
    }
    return type(type(config).__name__, (type(config), FactoryConfig), methods)
