"""This module reads the YAML files that users write: presets, configs and GPU catalogues."""

import re
from pathlib import Path
from typing import Any

import yaml

from strategies import UserError


class _Loader(yaml.SafeLoader):  # type: ignore[misc]
    """As in Hydra, a key may not be repeated, 1e-4 is a number, and a date is text."""

    def compose_mapping_node(self, anchor: Any) -> Any:
        node, seen = super().compose_mapping_node(anchor), set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    problem = f"{key.value} is given twice. Merge the two entries"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return node


_EXPONENT = re.compile(r"[-+]?\d[\d_]*(\.[\d_]*)?[eE][-+]?\d+$")
_Loader.add_implicit_resolver("tag:yaml.org,2002:float", _EXPONENT, list("-+0123456789"))
_Loader.add_constructor("tag:yaml.org,2002:timestamp", _Loader.construct_yaml_str)


def read_text(path: Path) -> str:
    """Returns the text of a YAML file, which is UTF-8, or UTF-16 with a byte order mark."""
    data = path.read_bytes()
    try:
        return data.decode(yaml.reader.Reader(data).encoding).removeprefix("\ufeff")
    except (yaml.YAMLError, UnicodeError):
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def read_yaml(path: Path) -> dict[Any, Any]:
    """Returns the mapping in a YAML file. Raises `OSError` if the file cannot be opened."""
    try:
        found = yaml.load(read_text(path), _Loader)
    except yaml.MarkedYAMLError as error:
        mark, problem = error.problem_mark, error.problem
        if "'\\t'" in problem:
            problem = "it has a tab. Use spaces instead"
        elif error.context_mark and error.context_mark.line != mark.line:
            problem += f", {error.context} from line {error.context_mark.line + 1}"
        raise UserError(f"Line {mark.line + 1} of {path} is not YAML: {problem}.") from None
    if found is not None and not isinstance(found, dict):
        kind = "a list" if isinstance(found, list) else "plain text"
        raise UserError(f"{path} holds {kind}. It must have lines of the form 'name: value'.")
    return found or {}
