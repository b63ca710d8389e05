"""This module counts and words the columns and the fields that do not reach the tokens."""

from collections import Counter
from collections.abc import Iterable

from orchestrator.common.format import pluralize

COLUMN, FIELD = "dropped column ", "dropped field "  # These begin the keys of a cache's counts.
HEADINGS = {COLUMN: "Columns not used", FIELD: "Left out of the conversations"}
NAMES_SHOWN, NAME_LENGTH, NAMES_PER_BATCH = 8, 40, 100


def count(counts: Counter[str], kind: str, names: Iterable[str]) -> None:
    """Counts one row for each name. The names are limited, in case every row has new ones."""
    for key in sorted({kind + name[:NAME_LENGTH] for name in names}):
        counts[key if key in counts or len(counts) < NAMES_PER_BATCH else f"{kind}others"] += 1


def describe(counts: Counter[str]) -> list[str]:
    """Returns a line for the columns and a line for the fields, if any were dropped."""
    lines = []
    for kind, heading in HEADINGS.items():
        found = [
            f"{key.removeprefix(kind)} ({pluralize(rows, 'row')})"
            for key, rows in counts.most_common()
            if key.startswith(kind)
        ]
        if found:
            more = f" and {len(found) - NAMES_SHOWN:,} more" if len(found) > NAMES_SHOWN else ""
            lines.append(f"{heading}: {', '.join(found[:NAMES_SHOWN])}{more}")
    if rows := counts["shortened"]:  # Version 2 of the token cache counted only this.
        lines.append(f"{HEADINGS[FIELD]}: tools or reasoning ({pluralize(rows, 'row')})")
    return lines
