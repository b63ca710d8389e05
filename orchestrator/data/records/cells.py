"""This module reads one cell of a row, or one field of a turn, as text, JSON or a flag."""

import json
import math
from collections.abc import Iterable
from typing import Any

from strategies import UserError

FLAGS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        for key, value in pairs:
            if found[key] != value:
                raise UserError(f"an object has two values for {key[:40]!r}. Remove one of them.")
    return found


parse_json = json.JSONDecoder(parse_constant=lambda _: None, object_pairs_hook=_object).decode
"""This reads NaN and Infinity as null, since that is how a table's missing values are written."""


def is_null(cell: Any) -> bool:
    return cell is None or (isinstance(cell, float) and not math.isfinite(cell))


def is_blank(cell: Any) -> bool:
    if isinstance(cell, str):
        return not cell or cell.isspace()
    return is_null(cell) or cell == []


def take(fields: dict[str, Any], names: Iterable[str]) -> tuple[str, Any]:
    """Removes the first of `names` that `fields` has, and returns it with its value."""
    for name in names:
        if name in fields:
            return name, fields.pop(name)
    return "", None


def from_json(cell: Any, name: str) -> Any:
    """Parses a string cell as JSON, which is how a CSV file holds a list or an object."""
    try:
        return parse_json(cell) if isinstance(cell, str) else cell
    except (ValueError, RecursionError):
        raise UserError(f"{name} is text that is not valid JSON. Correct the row.") from None


def as_text(cell: Any, name: str) -> str:
    if is_null(cell):
        return ""
    if isinstance(cell, bool | int | float):
        return json.dumps(cell)
    if not isinstance(cell, str):
        raise UserError(f"{name} must be a string, not {type(cell).__name__}.")
    try:
        cell.encode()
    except UnicodeEncodeError:
        raise UserError(f"{name} has half of a \\u surrogate pair. Remove that half.") from None
    return cell


def as_flag(cell: Any) -> bool | None:
    """Reads true, false, 1 or 0, which CSV holds as text. Returns None for any other value."""
    return FLAGS.get(str(cell).strip().lower())
