"""This module applies `model.config` to the fields of a model's config.json."""

import copy
import inspect
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS, RopeParameters

from orchestrator.config.values import brief, nearest, show
from strategies import UserError

Fields = dict[str, Any]
ROPE, OLD_ROPE, LOCAL_THETA = "rope_parameters", "rope_scaling", "rope_local_base_freq"
ROPE_BASICS = "rope_theta", "partial_rotary_factor"
"""These were fields of the config itself, and are now inside `rope_parameters`."""
ROPE_FIELDS = (ROPE, OLD_ROPE, LOCAL_THETA, *ROPE_BASICS)
FIXED_FIELDS = {
    **dict.fromkeys(("dtype", "torch_dtype"), "Set train.precision."),
    **dict.fromkeys(("vocab_size",), "Add tokens with model.new_tokens or model.tokenizer."),
    **dict.fromkeys(
        ("model_type", "architectures", "auto_map", "transformers_weights", "quantization_config"),
        "Set model.path to another model.",
    ),
}


def changed_fields(source: Fields, config: Any, changes: Mapping[str, Any]) -> Fields:
    """Returns `source`, the config.json from which `config` was read, with the changes made."""
    fields, text = copy.deepcopy(source), config.get_text_config()
    if text is config:
        _change(fields, config, changes, "model.config")
        return fields
    key = _text_key(config)
    for name in (changes.keys() & config.sub_configs.keys()) - {key}:
        raise UserError(
            f"model.config.{name} cannot be changed, because only the text part is trained. "
            "Leave it out."
        )
    changes = _without_text_key(changes, key)
    own = {n: v for n, v in changes.items() if n in type(config)().to_dict()}
    of_text = {n: v for n, v in changes.items() if n not in own or hasattr(text, n)}
    _change(fields, config, own, "model.config")
    # Older files have the text model's fields at the top, in place of a text config or beside it.
    if isinstance(fields.get(key), dict):
        _change(fields[key], text, of_text, "model.config")
        is_repeated = {*source, *(ROPE_FIELDS if source.keys() & ROPE_FIELDS else ())}
        of_text = {name: value for name, value in of_text.items() if name in is_repeated}
    _change(fields, text, of_text, "model.config")
    return fields


def check_applied(config: Any, changes: Mapping[str, Any]) -> None:
    """Refuses a change that the config's class has replaced by a value of its own."""
    text = config.get_text_config()
    changes = changes if text is config else _without_text_key(changes, _text_key(config))
    for name, value in changes.items():
        found = getattr(text, name, value)
        if isinstance(value, int | float) and name not in ROPE_FIELDS and found != value:
            raise UserError(
                f"model.config.{name}={show(value)} would have no effect: from its other fields, a "
                f"{config.model_type} sets it to {brief(found)}. Change those too, or leave it out."
            )


def check_field(name: str, config: Any, key: str) -> None:
    """Refuses a field that the config does not declare and that the model's code does not read."""
    known = {*type(config)().to_dict(), *config.attribute_map, "model_type"}
    if name in known:
        return
    files = Path(inspect.getfile(type(config))).parent.glob("*.py")
    code = "".join(file.read_text(encoding="utf-8") for file in files)
    if not re.search(rf'(config, |kwargs\.(get|pop)\()"{re.escape(name)}"', code):
        hint = nearest(name, known | {*ROPE_FIELDS} if ROPE in known else known, 0.6)
        hint = hint or f"Leave it out of {key}."
        raise UserError(f"A {config.model_type} has no field {brief(name)}. {hint}")


def _text_key(config: Any) -> str:
    text = config.get_text_config()
    found = (name for name, part in vars(config).items() if part is text)
    if not (key := next(found, None)):
        raise UserError(f"model.config cannot change a {config.model_type}. Edit its config.json.")
    return key


def _without_text_key(changes: Mapping[str, Any], key: str) -> Fields:
    """A text model's field may be given with or without the name of the text config before it."""
    nested = _mapping(changes.get(key, {}), f"model.config.{key}")
    return {name: value for name, value in changes.items() if name != key} | nested


def _mapping(value: Any, key: str) -> Fields:
    if not isinstance(value, dict):
        raise UserError(f"{key} holds fields, so it cannot be {brief(value)}. Set {key}.FIELD.")
    return {str(name): item for name, item in value.items()}


def _change(fields: Fields, config: Any, changes: Mapping[str, Any], key: str) -> None:
    changes = _mapping(changes, key)
    if getattr(config, ROPE, None):
        rope = {name: changes.pop(name) for name in ROPE_FIELDS if name in changes}
        if rope:
            for name in {OLD_ROPE, LOCAL_THETA, *ROPE_BASICS}.difference(vars(type(config)())):
                fields.pop(name, None)  # The export adds these again, with the new values.
            fields[ROPE] = _changed_rope(getattr(config, ROPE), rope)
            fields |= {name: rope[name] for name in rope.keys() & fields.keys() - {ROPE}}
    for name, value in changes.items():
        if name in FIXED_FIELDS:
            raise UserError(f"{key}.{name} cannot be changed. {FIXED_FIELDS[name]}")
        if name not in fields:
            check_field(name, config, key)
        old = fields.get(name, vars(config).get(name))
        if name in config.sub_configs:
            _change(fields.setdefault(name, {}), getattr(config, name), value, f"{key}.{name}")
            continue
        value = _like(old, value, f"{key}.{name}")
        declared = config.attribute_map.get(name, name)
        aliases = (alias for alias, target in config.attribute_map.items() if target == declared)
        fields |= dict.fromkeys([declared, *filter(fields.__contains__, aliases)], value)


def _like(old: Any, new: Any, key: str) -> Any:
    """Returns the new value in the type of the old one, as configs refuse 0 in place of 0.0."""
    if isinstance(old, dict) and isinstance(new, dict):
        return old | new
    if {type(old), type(new)} <= {int, float}:
        if new < 0 <= old:
            raise UserError(f"{key} must not be negative, and it is {new}. The model has {old}.")
        return type(old)(new) if float(new).is_integer() else new
    return new


def _changed_rope(parameters: Fields, changes: Fields) -> Fields:
    """Returns `rope_parameters` with changes that are in its own spelling, or in the older one."""
    if {ROPE, OLD_ROPE} <= changes.keys():
        raise UserError(f"model.config has {ROPE} and its older name, {OLD_ROPE}. Set only one.")
    key = f"model.config.{ROPE if ROPE in changes else OLD_ROPE}"
    scaling = changes.get(ROPE, changes.get(OLD_ROPE, {}))
    flat = {"rope_type": "default"} if scaling is None else _mapping(scaling, key)
    flat |= {name: changes[name] for name in ROPE_BASICS if name in changes}
    kinds = [name for name, part in parameters.items() if isinstance(part, dict)]
    if LOCAL_THETA in changes and "sliding_attention" not in kinds:
        raise UserError(f"The model has no field {LOCAL_THETA}. Did you mean rope_theta?")
    if not kinds:
        return _changed_rope_part(parameters, flat, key)
    # Each kind of layer has its own parameters. The older spelling means those of full attention.
    parts = {kind: _mapping(flat.pop(kind, {}), f"{key}.{kind}") for kind in kinds}
    if flat and "full_attention" not in kinds:
        raise UserError(f"Name the kind of layer after {key}: one of {', '.join(kinds)}.")
    parts.get("full_attention", {}).update(flat)
    if LOCAL_THETA in changes:
        parts["sliding_attention"]["rope_theta"] = changes[LOCAL_THETA]
    return parameters | {k: _changed_rope_part(parameters[k], parts[k], key) for k in kinds}


def _changed_rope_part(old: Fields, changes: Fields, key: str) -> Fields:
    known = {*RopeParameters.__annotations__, *old, "type"}
    for name in changes.keys() - known:
        raise UserError(f"{key} has no field {brief(name)}. {nearest(name, known)}".strip())
    kind = changes.pop("type", None)
    kind = str(changes.pop("rope_type", kind or old["rope_type"]))
    kept = old
    if kind != old["rope_type"]:
        if kind not in (kinds := ["default", *ROPE_INIT_FUNCTIONS]):
            raise UserError(f"{key} has the type {brief(kind)}. Choose from: {', '.join(kinds)}.")
        kept = {n: value for n, value in old.items() if n in ROPE_BASICS or "mrope" in n}
        kept |= {"type": kind} if "type" in old else {}
    if kind == "default" and (unused := [n for n in changes if "factor" in n.split("_")[:1]]):
        raise UserError(
            f"{key}.{unused[0]} has no effect without a type of scaling. "
            f"Set {key}.rope_type too, such as linear or yarn."
        )
    for name, value in changes.items():
        if name in (*ROPE_BASICS, "factor"):
            if type(value) not in (int, float) or value <= 0:
                raise UserError(f"{name} in model.config must be above 0, not {brief(value)}.")
            changes[name] = float(value)  # Version 4 refuses a whole number for some of these.
    return kept | changes | {"rope_type": kind}
