"""This module converts between plain values and a `Config`, and validates every value."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import MISSING, asdict, fields, is_dataclass
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

import yaml

from orchestrator.common.secrets import HIDDEN, hide_secrets
from orchestrator.config.conflicts import conflicts
from orchestrator.config.hints import KEYS as KEYS
from orchestrator.config.hints import SECTIONS as SECTIONS
from orchestrator.config.hints import brief as brief
from orchestrator.config.hints import check_keys
from orchestrator.config.hints import nearest as nearest
from orchestrator.config.hints import show as show
from orchestrator.config.schema import Config
from strategies import UserError

_PACKAGE = Path(__file__).parents[1]
# conf/ is inside the package in a wheel, and next to the package in a source checkout.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
Values = dict[str, Any]  # This maps a dotted key, such as "optim.lr", to its value.
T = TypeVar("T")


def to_values(config: Config) -> Values:
    pairs = (key.split(".") for key in KEYS)
    return {f"{part}.{name}": getattr(getattr(config, part), name) for part, name in pairs}


def flatten(tree: Mapping[str, Any]) -> Values:
    values: Values = {}
    for name, section in tree.items():
        if isinstance(section, Mapping):
            values |= {f"{name}.{key}": value for key, value in section.items()}
        else:
            values[name] = section
    return values


def to_tree(config: Config) -> dict[str, Values]:
    """Returns the config as it may be saved or shown, which is with its URLs' secrets hidden."""
    tree = map_texts(hide_secrets, asdict(config))
    # These are text for the model, and a resume needs them exactly.
    tree["log"]["samples"] = map_texts(str, config.log.samples)
    tree["model"]["new_tokens"] = map_texts(str, config.model.new_tokens)
    tree["log"]["webhook"] = config.log.webhook and HIDDEN
    return tree


def map_texts(change: Callable[[str], str], value: Any) -> Any:
    """Returns the value as plain lists and dicts, with `change` applied to each text in it."""
    if isinstance(value, dict):
        return {name: map_texts(change, item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_texts(change, item) for item in value]
    return change(value) if isinstance(value, str) else value


def to_yaml(config: Config) -> str:
    return yaml.safe_dump(to_tree(config), sort_keys=False, allow_unicode=True)


def with_overrides(config: Config, values: Values) -> Config:
    return build(to_values(config) | values)


def build(values: Values, *, check_conflicts: bool = True) -> Config:
    """Returns a validated config. Keys that are not in `values` get their defaults."""
    sections: dict[str, Values] = {name: {} for name in SECTIONS}
    check_keys(values, "The config")
    for key, value in values.items():
        section, name = key.split(".")
        sections[section][name] = _checked(value, KEYS[key].type, key)
    config = Config(**{name: SECTIONS[name](**section) for name, section in sections.items()})
    if check_conflicts and (problem := next(conflicts(config), None)):
        raise UserError(problem)
    return config


def build_record(kind: type[T], entry: Mapping[Any, Any], where: str) -> T:
    """Returns a validated dataclass from a user's mapping. `where` names it in errors."""
    known = {field.name: field for field in fields(kind)}  # type: ignore[arg-type]
    if unknown := [str(name) for name in entry if name not in known]:
        hint = nearest(unknown[0], known) or f"Its fields are: {', '.join(known)}."
        raise UserError(f"{where} has the unknown field {unknown[0]}. {hint}")
    if missing := [n for n, field in known.items() if field.default is MISSING and n not in entry]:
        raise UserError(f"{where} needs {' and '.join(missing)}.")
    return kind(**{n: _checked(v, known[n].type, f"{n} of {where}") for n, v in entry.items()})


def _checked(value: Any, kind: Any, name: str) -> Any:
    try:
        return _convert(value, kind)
    except OverflowError as error:
        raise UserError(f"{name} must be at most {error}, not {brief(value)}.") from None
    except ValueError:
        value = HIDDEN if value and name == "log.webhook" else value
        quoted = isinstance(value, str) and re.fullmatch(r"[\d.]+(e[-+]?\d+)?", value)
        given = f'the text "{brief(value)}"' if quoted else brief(value)
        raise UserError(f"{name} must be {_describe(kind)}, not {given}.") from None


def _convert(value: Any, kind: Any) -> Any:
    """Returns `value` as the type annotation `kind`, or raises `ValueError` if it does not fit.

    For a number that is valid but too large, it raises `OverflowError` with the limit.
    """
    origin, args = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        for option in args:
            with suppress(ValueError):
                return _convert(value, option)
    elif origin is Annotated:
        limit = args[1]
        if type(value) in (int, float) and limit.most < value < limit.below:
            raise OverflowError(f"{limit.most:,}")
        number = _convert(value, args[0])
        if limit.low <= number < limit.below:
            return number
    elif origin is Literal:
        if any(type(value) is type(option) and value == option for option in args):
            return value
        if value is False and "off" in args:  # YAML reads an unquoted off as false.
            return "off"
    elif origin is tuple:
        if isinstance(value, list | tuple) and value:
            kinds = [args[0]] * len(value) if args[-1] is ... else args
            return tuple(_convert(*pair) for pair in zip(value, kinds, strict=True))
    elif isinstance(kind, type) and is_dataclass(kind) and isinstance(value, dict):
        return build_record(kind, value, f"the group {show(value)}")
    elif type(value) is (origin or kind):
        if value != "" and not (kind is str and "\0" in value):
            return value
    elif {kind, type(value)} == {int, float} and float(value).is_integer():  # steps=1e3 or lr=1
        return kind(value)
    raise ValueError(value)


def _describe(kind: Any) -> str:
    origin, args = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        return " or ".join(map(_describe, args))
    if origin is Annotated:
        return args[1].text
    if origin is Literal:
        return " or ".join(map(str, args))
    if origin is tuple:
        count = "" if args[-1] is ... else f" of {len(args)}"
        return f"a list{count} (each {_describe(args[0])})"
    if is_dataclass(kind):
        return "{" + ", ".join(field.name for field in fields(kind)) + "}"
    return {str: "text", bool: "true or false", dict: "a mapping", NoneType: "null"}[origin or kind]
