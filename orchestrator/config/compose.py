"""Command-line overrides and YAML files in, a checked `Config` out. The only user of Hydra."""

import json
from collections.abc import Sequence
from itertools import product
from os import PathLike
from pathlib import Path

from hydra import compose, initialize_config_dir
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException
from hydra.initialize import get_gh_backup, restore_gh_from_backup
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from orchestrator.config import resume
from orchestrator.config.job import lasting_folder
from orchestrator.config.places import is_hub_id, is_url, place, reaching
from orchestrator.config.schema import Config
from orchestrator.config.values import (
    CONF,
    KEYS,
    Values,
    build,
    flatten,
    from_yaml,
    nearest,
    takes_text,
    to_tree,
)
from strategies import UserError

GROUPS = ("model", "strategy")
STORE_KEYS = ("run.dir", "checkpoint.dir", "checkpoint.load")
PATH_KEYS = (*STORE_KEYS, "data.cache_dir", "strategy.offload_dir", "cluster.catalogue")


def options(group: str, folders: Sequence[Path] = (CONF,)) -> list[str]:
    return sorted({file.stem for folder in folders for file in folder.glob(f"{group}/*.yaml")})


def compose_config(
    overrides: Sequence[str],
    config_dir: str | PathLike[str] | None,
    config_name: str | None,
    *,
    resuming: bool = True,
) -> Config:
    """Without `resuming`, an earlier run in `run.dir` is not looked for."""
    folders = [CONF, *([Path(config_dir).expanduser().resolve()] if config_dir else [])]
    if not folders[-1].is_dir():
        raise UserError(f"--config-dir names {config_dir}, which is not a folder.")
    for_hydra = [_for_hydra(text, folders, own_defaults=bool(config_name)) for text in overrides]
    values = _compose(folders, config_name, for_hydra, to_tree(Config()))
    # Without the schema's defaults, what is left was set by an override or by the user's files.
    bare, defaults = _compose(folders, config_name, for_hydra, {}), _compose([CONF], None, [], {})
    named = {_key(text) for text in overrides}
    named |= {key for key in bare if key not in defaults or bare[key] != defaults[key]}
    named |= {group for group in GROUPS if f"{group}.name" in named}

    for key in filter(values.get, ("model.path", "model.factory")):
        if named & {"model", "model.architecture"}:
            raise UserError(f"{key} and model=NAME both choose the model. Set only one.")
        values |= {"model.name": None, "model.architecture": None}
    build(values, is_whole=False)  # the types are checked before anything is taken for a path
    values |= _absolute_paths(values)
    if (folder := values.get("run.dir")) and not resuming:
        return build(values, is_whole=False)
    with reaching(folder):
        if folder and (place(folder) / resume.RUN_MARKER).is_file():
            saved = from_yaml(place(folder) / resume.SAVED_CONFIG)
            return resume.carry_over(saved, build(values, is_whole=False), named)
    return build(values)


def sweep(overrides: Sequence[str]) -> list[list[str]]:
    """The overrides of each run of a `--multirun`."""
    choices = []
    for text in overrides:
        try:
            parsed = OverridesParser.create().parse_override(text)
        except HydraException:
            parsed = None  # composing says what is wrong with it, unless it is plain text
        if parsed and parsed.is_discrete_sweep():
            key = parsed.get_key_element()
            choices.append([f"{key}={value}" for value in parsed.sweep_string_iterator()])
        else:
            choices.append([text])
    return [list(run) for run in product(*choices)]


def _key(override: str) -> str:
    return override.partition("=")[0].lstrip("+")


def _for_hydra(override: str, folders: Sequence[Path], *, own_defaults: bool) -> str:
    """Makes `+` optional. Hydra then accepts any key, and the schema finds the misspelt ones."""
    key, value = _key(override), override.partition("=")[2]
    if "=" not in override:
        raise UserError(f"{override} is neither a command nor key=value. See --help.")
    if presets := options(key, folders) if key.isidentifier() else []:
        if value not in presets:
            raise UserError(
                f"There is no {key} named {value}. {nearest(value, presets)}\n"
                f"Choose from: {', '.join(presets)}."
                + ("\nFor a Hugging Face id or folder, set model.path." if key == "model" else "")
            )
        return (
            f"{key}={value}" if key in GROUPS else override if own_defaults else f"+{key}={value}"
        )
    if key.isidentifier():
        hint = nearest(key, [*GROUPS, *KEYS]) or "For presets of your own, give --config-dir."
        raise UserError(f"There is no key {key}. {hint}")
    if takes_text(key) and value.startswith("[") and not {"'", '"'} & set(value):
        value = f"[{','.join(_quoted(item.strip()) for item in value.strip('[]').split(','))}]"
    if takes_text(key) and value != "null" and not value.startswith(("[", "'", '"')):
        value = _quoted(value)
    return f"++{key}={value}"


def _quoted(text: str) -> str:
    """Paths hold spaces and accents, which Hydra refuses, and 007, which it takes for 7."""
    return QuotedString(text, Quote.single).with_quotes()


def _compose(
    folders: Sequence[Path], config_name: str | None, overrides: list[str], schema: Values
) -> Values:
    ConfigStore.instance().store(name="schema", node=schema)
    primary, *others = reversed(folders) if config_name else folders
    search_path = json.dumps([f"file://{folder}" for folder in others], ensure_ascii=False)
    callers_hydra = get_gh_backup()
    GlobalHydra.instance().clear()
    try:
        with initialize_config_dir(str(primary), version_base="1.3"):
            tree = compose(config_name or "config", [f"hydra.searchpath={search_path}", *overrides])
        plain = OmegaConf.to_container(tree, resolve=bool(schema), throw_on_missing=True)
    except (HydraException, OmegaConfBaseException, YAMLError, UnicodeDecodeError) as error:
        reason = str(error).split("\nSee https://")[0].split("\n\nConfig search path")[0]
        culprit = getattr(error, "override", None)
        where = f"Cannot read {culprit.lstrip('+')}" if culprit else "Cannot compose the config"
        raise UserError(f"{where}: {reason.strip()}") from None
    finally:
        restore_gh_from_backup(callers_hydra)
    assert isinstance(plain, dict)
    return flatten({str(name): section for name, section in plain.items()})


def _absolute_paths(values: Values) -> Values:
    """So that workers, and a resume from another folder, mean the same files."""

    def absolute(key: str, path: str) -> str:
        if path.startswith("s3://") and key in STORE_KEYS:
            return path.rstrip("/")
        if is_url(path):
            kinds = "a path or an s3:// URL" if key in STORE_KEYS else "a path on this machine"
            raise UserError(f"{key} must be {kinds}, not the URL {path}.")
        base = lasting_folder() if key in STORE_KEYS else Path()
        return str((base / Path(path).expanduser()).resolve())

    paths: Values = {key: absolute(key, values[key]) for key in PATH_KEYS if values.get(key)}
    for key in filter(values.get, ("data.path", "data.eval_path")):
        given = [values[key]] if isinstance(values[key], str) else values[key]
        found = [
            path if is_url(path) or is_hub_id(path) else _keeping_its_name(path) for path in given
        ]
        paths[key] = found if len(found) > 1 else found[0]
    for key in filter(values.get, ("model.path", "model.tokenizer")):
        if Path(values[key]).expanduser().exists():
            paths[key] = absolute(key, values[key])
    return paths


def _keeping_its_name(path: str) -> str:
    """The name tells the format, and the Hub's cache links to files named by their hash."""
    given = Path(path).expanduser()
    target = given.resolve()
    return str(
        given.parent.resolve() / given.name if given.suffix and not target.suffix else target
    )
