"""This module reads the keys that a user gives in a config file or in a dict."""

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from orchestrator.common.storage import is_url
from orchestrator.config.hints import KEYS, SECTIONS, brief, check_keys
from orchestrator.config.paths import MODEL_KEYS, absolute
from orchestrator.config.presets import escaped, presets_of
from orchestrator.config.resume import ALTERNATIVE_KEYS
from orchestrator.config.values import Values, map_texts
from orchestrator.config.yaml_file import read_yaml
from strategies import UserError

FILE_SUFFIXES = (".yaml", ".yml", ".json")
MAX_FILE_BYTES = 2**20
INPUT_KEYS = ("data.path", "data.eval_path", "checkpoint.load", "cluster.catalogue", *MODEL_KEYS)
Argument = str | os.PathLike[str] | Mapping[str, Any]
"""An argument is a `key=value` override, the path of a config file, or a dict of keys."""


@dataclass(frozen=True)
class UserKeys:
    values: Values = field(default_factory=dict)
    presets: dict[str, str] = field(default_factory=dict)  # This maps a group to a preset's name.
    defaults: list[Any] = field(default_factory=list)  # This is a file's defaults list for Hydra.

    def without(self, keys: Collection[str]) -> "UserKeys":
        values = {key: value for key, value in self.values.items() if key not in keys}
        presets = {group: name for group, name in self.presets.items() if group not in keys}
        return replace(self, values=values, presets=presets)

    def giving_way_to(self, keys: Collection[str]) -> "UserKeys":
        """Drops what `keys` replace: `train.steps` replaces `train.epochs`, for example."""
        replaced = {key for key in keys if key not in KEYS} | {f"{key}.name" for key in keys}
        for alternatives in (*ALTERNATIVE_KEYS, {"model", "model.path", "model.factory"}):
            if not alternatives.isdisjoint(keys):
                replaced |= alternatives.difference(keys)
        return self.without(replaced)

    def updated(self, later: "UserKeys") -> "UserKeys":
        named = {key for key, value in later.values.items() if value is not None}
        kept = self.giving_way_to(named | later.presets.keys())
        values = kept.values | later.values
        for key, value in kept.values.items():
            if isinstance(value, dict) and isinstance(values[key], dict):
                values[key] = value | values[key]
        return UserKeys(values, kept.presets | later.presets, kept.defaults + later.defaults)

    def to_file(self) -> dict[str, Any]:
        return {"defaults": self.defaults, **self.presets, **self.values}


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+")


def whole_key(key: str) -> str:
    """Returns model.architecture for model.architecture.hidden_size, and any other key as it is."""
    return known if (known := ".".join(key.split(".")[:2])) in KEYS else key


def is_file(argument: Argument) -> bool:
    if isinstance(argument, str) and argument.lower().endswith(FILE_SUFFIXES):
        return "=" not in argument or os.path.isfile(argument)  # noqa: PTH113
    return isinstance(argument, os.PathLike)


def split_arguments(
    arguments: Argument | Sequence[Argument], folders: Sequence[Path]
) -> tuple[UserKeys, list[str]]:
    """Returns the keys of the file and the dicts, and the `key=value` overrides."""
    if isinstance(arguments, str) and not is_file(arguments):
        raise UserError(
            f"{brief(arguments)} is not the path of a .yaml file. Overrides must be a list, as in "
            f"{brief(arguments.split())}, or a dict."
        )
    if isinstance(arguments, str | os.PathLike | Mapping):
        arguments = [arguments]
    if len(files := list(filter(is_file, arguments))) > 1:
        raise UserError(f"{files[0]} and {files[1]} are both config files. Give only one.")
    keys, overrides = UserKeys(), []
    for argument in arguments:
        if isinstance(argument, Mapping):
            found = _interpreted(argument, folders, "The dict")
            keys = keys.updated(replace(found, values=map_texts(escaped, found.values)))
        elif is_file(argument):
            keys = keys.updated(_read_file(os.fspath(argument), folders))
        elif isinstance(argument, str):
            overrides.append(argument)
        else:
            raise UserError(f"{brief(argument)} is not key=value, a file's path or a dict.")
    typed = [key_of(text) for text in overrides if not text.endswith("=null")]
    return keys.giving_way_to(typed), overrides


def _read_file(name: str, folders: Sequence[Path]) -> UserKeys:
    file = Path(absolute("config", name))
    try:
        if file.stat().st_size > MAX_FILE_BYTES:
            raise UserError(f"{name} is too large for a config file. For data, set data.path.")
        content = read_yaml(file)
    except OSError as error:
        raise UserError(f"Cannot read {name}: {error.strerror}. Check the path.") from None
    if not content:
        raise UserError(f"{name} is empty. Write your keys into it.")
    keys = _interpreted(content, folders, name)
    for key in filter(keys.values.get, INPUT_KEYS):
        paths = keys.values[key]
        for path in paths if isinstance(paths, list) else [paths]:
            _check_not_only_beside(file, key, str(path))
    return keys


def _check_not_only_beside(file: Path, key: str, path: str) -> None:
    exists = os.path.exists  # Unlike that of `Path`, this accepts any text.
    if not is_url(path) and not exists(path) and exists(file.parent / path):
        raise UserError(
            f"{key}={path} is beside {file}, but a path starts from the current folder, as on the "
            f"command line. Write {os.path.relpath(file.parent / path)}, or run from {file.parent}."
        )


def _interpreted(content: Mapping[Any, Any], folders: Sequence[Path], where: str) -> UserKeys:
    try:
        tree = _plain(content, "")
    except RecursionError:
        raise UserError(f"{where} contains itself, or is nested too deeply. Flatten it.") from None
    if not isinstance(defaults := tree.pop("defaults", []), list):
        raise UserError(f"In {where}, defaults must be a list, as in [config, _self_].")
    presets, values = {}, Values()
    for key, value in _dotted(tree):
        if isinstance(value, str) and presets_of(key, folders):
            presets[key] = value
            continue
        *parents, last = whole_key(key), *key.removeprefix(whole_key(key)).split(".")[1:]
        holder = values
        for parent in parents:
            holder = holder.setdefault(parent, {}) if isinstance(holder, dict) else holder
        if not isinstance(holder, dict) or last in holder:
            raise UserError(f"{where} sets {brief(key)} twice. Remove one of the two.")
        holder[last] = value
    check_keys(values, where)
    for key, name in values.items():  # A section can name its preset beside its keys.
        group = key.removesuffix(".name")
        if name in presets_of(group, folders):
            presets.setdefault(group, name)
    return UserKeys(values, presets, defaults)


def _dotted(tree: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields the keys of a tree. It stops at a key of ours, whose value may be a mapping."""
    for name, value in tree.items():
        key = f"{prefix}{name}"
        if isinstance(value, dict) and whole_key(key) not in KEYS:
            yield from _dotted(value, f"{key}.")
        elif value is not None or key not in SECTIONS:
            yield key, value  # A section is null if all of its keys are commented out.


def _plain(value: Any, key: str) -> Any:
    """Returns the value as YAML would give it. Ray Tune, for one, passes NumPy's numbers."""
    if isinstance(value, Mapping):
        return {name: _plain(item, f"{key}.{name}".lstrip(".")) for name, item in value.items()}
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)
    if isinstance(value, str | os.PathLike) or hasattr(value, "as_posix"):  # A UPath has that.
        return str(value)
    if isinstance(value, Sequence) and not isinstance(value, bytes):
        return [_plain(item, key) for item in value]
    raise UserError(
        f"{brief(key)} is a {type(value).__name__}. Give text, a number, a path, a list or a dict. "
        "Name a model or data by its path, and a class or a function as MODULE:NAME."
    )
