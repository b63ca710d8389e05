"""Telling a path on this machine from a URL and from a Hub id."""

import re
from pathlib import Path

DATA_ENDING = re.compile(
    r".*[.](txt|text|md|rst|jsonl?|ndjson|[ct]sv|parquet|pq|arrow|feather|gz|bz2|xz|zstd?|zip)",
    re.IGNORECASE,
)


def is_url(path: str) -> bool:
    return "://" in path


def is_hub_id(path: str) -> bool:
    """OWNER/NAME, and perhaps a path in it, where the current folder has nothing named OWNER."""
    match = re.fullmatch(r"(\w[\w.-]*)/([\w.-]+)(/.*)?", path)
    return bool(match and not Path(match[1]).exists() and not DATA_ENDING.fullmatch(match[2]))
