"""Turning plain values into a `Config` and back, with a message for each kind of mistake."""

import difflib
import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import MISSING, Field, asdict, fields, is_dataclass
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

import yaml

from orchestrator.config.conflicts import conflicts
from orchestrator.config.schema import Config
from strategies import UserError

_PACKAGE = Path(__file__).parents[1]
# A wheel has the folder inside the package, and a checkout beside it.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
SECTIONS: dict[str, Any] = {section.name: section.type for section in fields(Config)}
KEYS: dict[str, Field[Any]] = {
    f"{name}.{key.name}": key for name, section in SECTIONS.items() for key in fields(section)
}
Values = dict[str, Any]
"""By dotted key."""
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
    """Dictionaries and lists only."""
    return json.loads(json.dumps(asdict(config)))


def to_yaml(config: Config) -> str:
    return yaml.safe_dump(to_tree(config), sort_keys=False, allow_unicode=True)


def from_yaml(path: Path) -> Config:
    try:
        return build(flatten(yaml.safe_load(path.read_text(encoding="utf-8"))))
    except (yaml.YAMLError, AttributeError, UserError) as error:
        raise UserError(f"{path} is not a run's config as it was saved: {error}") from None


def changed(config: Config, values: Values) -> Config:
    return build(to_values(config) | values)


def build(values: Values, *, is_whole: bool = True) -> Config:
    """Checks every value and, if `is_whole`, that they go together. The rest get defaults."""
    sections: dict[str, Values] = {name: {} for name in SECTIONS}
    for key, value in values.items():
        if key not in KEYS:
            raise UserError(f"There is no key {key}. {nearest(key, KEYS) or 'See --help.'}")
        section, name = key.split(".")
        sections[section][name] = _checked(value, KEYS[key].type, key)
    config = Config(**{name: SECTIONS[name](**section) for name, section in sections.items()})
    for problem in conflicts(config) if is_whole else ():
        raise UserError(problem)
    return config


def build_record(kind: type[T], entry: Mapping[Any, Any], where: str) -> T:
    """A dataclass from a user's mapping, checked as keys are."""
    known = {field.name: field for field in fields(kind)}  # type: ignore[arg-type]
    for name in (name for name in entry if name not in known):
        hint = nearest(str(name), known) or f"It takes: {', '.join(known)}."
        raise UserError(f"{where} has the unknown field {name}. {hint}")
    if missing := [n for n, field in known.items() if field.default is MISSING and n not in entry]:
        raise UserError(f"{where} needs {' and '.join(missing)}.")
    return kind(**{n: _checked(v, known[n].type, f"{n} of {where}") for n, v in entry.items()})


def _checked(value: Any, kind: Any, name: str) -> Any:
    try:
        return _convert(value, kind)
    except ValueError:
        quoted = isinstance(value, str) and value.replace(".", "").isdigit()
        given = f'the text "{value}"' if quoted else show(value)
        raise UserError(f"{name} must be {_describe(kind)}, not {given}.") from None


def nearest(word: str, known: Iterable[str]) -> str:
    names = list(known)
    same_ending = [name for name in names if name.split(".")[-1] == word.split(".")[-1]]
    matches = difflib.get_close_matches(word, same_ending or names, 1, 0 if same_ending else 0.5)
    return f"Did you mean {matches[0]}?" if matches else ""


def show(value: Any) -> str:
    """As it would be typed."""
    return value if isinstance(value, str) and value else json.dumps(value, default=str)


def takes_text(key: str) -> bool:
    if key.startswith("submit.env."):
        return True
    kinds = (KEYS[key].type, *get_args(KEYS[key].type)) if key in KEYS else ()
    return str in kinds and bool not in kinds


def _convert(value: Any, kind: Any) -> Any:
    origin, args = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        for option in args:
            with suppress(ValueError):
                return _convert(value, option)
    elif origin is Annotated:
        number, limit = _convert(value, args[0]), args[1]
        if limit.low <= number < limit.below:
            return number
    elif origin is Literal:
        if any(type(value) is type(option) and value == option for option in args):
            return value
    elif origin is tuple:
        if isinstance(value, list | tuple) and value:
            kinds = [args[0]] * len(value) if args[-1] is ... else args
            return tuple(_convert(*pair) for pair in zip(value, kinds, strict=True))
    elif isinstance(kind, type) and is_dataclass(kind) and isinstance(value, dict):
        return build_record(kind, value, f"the group {show(value)}")
    elif type(value) is (origin or kind) and value != "":
        return value
    elif {kind, type(value)} == {int, float} and float(value).is_integer():  # 1e3 steps, or lr=1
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
