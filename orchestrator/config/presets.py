"""This module has Hydra merge the built-in presets, the user's YAML files and the overrides."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra import compose, initialize
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.object_type import ObjectType
from hydra.core.plugins import Plugins
from hydra.initialize import get_gh_backup, restore_gh_from_backup
from hydra.plugins.config_source import ConfigResult, ConfigSource
from omegaconf import OmegaConf
from omegaconf.errors import InterpolationKeyError

from orchestrator.config.values import CONF, SECTIONS, Values, flatten, nearest
from orchestrator.config.yaml_file import read_text, read_yaml
from strategies import UserError

SCHEME, USER_TREE = "orchestrator", "your_config"
PACKAGE_HEADER = re.compile(r"(?:[ \t]*(?:#.*)?\r?\n)*?[ \t]*#[ \t]*@package[ \t]+(\S+)")


class _Folder(ConfigSource):
    """Hydra reads a folder through this class. Its own reader misreads files saved on Windows."""

    @staticmethod
    def scheme() -> str:
        return SCHEME

    def load_config(self, config_path: str) -> ConfigResult:
        file = _file(Path(self.path), config_path)
        header = PACKAGE_HEADER.match(read_text(file))
        tree = OmegaConf.create(read_yaml(file))
        return ConfigResult(
            self.provider, self.full_path(), tree, {"package": header and header[1]}
        )

    def available(self) -> bool:
        return self.is_group("")

    def is_group(self, config_path: str) -> bool:
        return Path(self.path, config_path).is_dir()

    def is_config(self, config_path: str) -> bool:
        return _file(Path(self.path), config_path).is_file()

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        return options(config_path or ".", [Path(self.path)])


Plugins.instance().register(_Folder)


def options(group: str, folders: Sequence[Path] = (CONF,)) -> list[str]:
    return sorted({file.stem for folder in folders for file in (folder / group).glob("*.yaml")})


def presets_of(key: str, folders: Sequence[Path]) -> list[str]:
    """Returns the presets that a user's key chooses from, or none if it is not a group's name."""
    return options(key, folders) if key.isidentifier() and len(key) < 100 else []


def escaped(text: str) -> str:
    """Returns the text in the form that Hydra resolves to the text itself."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def merged(
    folders: Sequence[Path],
    config_name: str | None,
    user_tree: dict[str, Any],
    overrides: list[str],
    schema: Values,
) -> Values:
    """Runs Hydra with `schema` as the defaults, and restores the calling program's Hydra state.

    `user_tree` is a config that comes after the presets and before the overrides.
    With an empty `schema`, it returns only what the files and overrides set, with `${...}` as text.
    """
    folders = folders[::-1] if config_name else folders
    search_path = json.dumps([f"{SCHEME}://{folder}" for folder in folders], ensure_ascii=False)
    hydra_backup = get_gh_backup()
    GlobalHydra.instance().clear()
    try:
        ConfigStore.instance().store("schema", schema)
        ConfigStore.instance().store(USER_TREE, user_tree)
        has_base = any(entry in ("config", "schema") for entry in user_tree.get("defaults", ()))
        base = [] if has_base and not config_name else _defaults(folders, config_name)
        ConfigStore.instance().store(SCHEME, {"defaults": [*base, USER_TREE, "_self_"]})
        with initialize(None, SCHEME, version_base="1.3"):
            tree = compose(SCHEME, [f"hydra.searchpath={search_path}", *overrides])
        plain = OmegaConf.to_container(tree, resolve=bool(schema), throw_on_missing=True)
    except UserError:
        raise
    except Exception as error:  # Hydra and OmegaConf raise many kinds of error for a wrong file.
        reason = str(error).split("\nSee https://")[0].split("\n\nConfig search path")[0]
        culprit = getattr(error, "override", None)
        where = f"Cannot read {culprit.lstrip('+')}" if culprit else "Cannot compose the config"
        if isinstance(error, InterpolationKeyError):
            reason += (
                "\n${...} stands for another key's value. For the text itself, write \\${...}."
            )
        raise UserError(f"{where}: {reason.strip() or error.__cause__}") from None
    finally:
        restore_gh_from_backup(hydra_backup)
    assert isinstance(plain, dict)
    # A section is null if a file has its name and all of its keys are commented out.
    return flatten({str(n): v for n, v in plain.items() if v is not None or n not in SECTIONS})


def _defaults(folders: Sequence[Path], config_name: str | None) -> list[object]:
    """Returns Hydra's defaults list. A file without a list of its own gets the built-in one."""
    if not config_name:
        return ["config"]
    file = next(filter(Path.is_file, (_file(folder, config_name) for folder in folders)), None)
    if not file or Path(config_name).is_absolute():
        hint = nearest(config_name, options(".", folders))
        raise UserError(
            f"There is no config file named {config_name}. For the file DIR/NAME.yaml, give "
            f"--config-dir DIR --config-name NAME, or only its path. {hint}".strip()
        )
    if not (content := read_yaml(file)):
        raise UserError(f"{file} is empty. Write your keys into it, or leave out --config-name.")
    builtin = [] if "defaults" in content else read_yaml(CONF / "config.yaml")["defaults"]
    return [*(entry for entry in builtin if entry != "_self_"), config_name]


def _file(folder: Path, name: str) -> Path:
    return folder / f"{name.removesuffix('.yaml')}.yaml"
