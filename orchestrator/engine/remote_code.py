"""A family whose code comes with the model. It is run only under `model.trust_remote_code`."""

import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig
from transformers.dynamic_module_utils import get_class_from_dynamic_module

MODEL_CLASS = "AutoModelForCausalLM"


def remote_config(folder: Path) -> Any:
    config = AutoConfig.from_pretrained(folder, trust_remote_code=True)
    if MODEL_CLASS not in getattr(config, "auto_map", {}):
        return config
    code = {file.name: file.read_bytes() for file in folder.glob("*.py")}
    return _revived(
        tuple(sorted(code.items())), config.to_json_string(use_diff=False), vars(config)
    )


def _revived(code: tuple[tuple[str, bytes], ...], fields: str, state: dict[str, Any]) -> Any:
    config: Any = object.__new__(_config_class(code, fields))
    vars(config).update(state)
    return config


@cache
def _config_class(code: tuple[tuple[str, bytes], ...], fields: str) -> type:
    """Its instances carry the code along, as another node has not got the folder."""
    with tempfile.TemporaryDirectory() as name:
        for file, content in (*code, ("config.json", fields.encode())):
            Path(name, file).write_bytes(content)
        config = AutoConfig.from_pretrained(name, trust_remote_code=True)
        family: Any = get_class_from_dynamic_module(config.auto_map[MODEL_CLASS], name)
    methods = {
        "_auto_class": None,  # or saving a config would copy this file as the family's code
        "make_model": lambda self: family._from_config(self, dtype=torch.float32),
        "__reduce__": lambda self: (_revived, (code, fields, vars(self))),
    }
    return type(type(config).__name__, (type(config),), methods)
