"""This module gives files their final names, once they are complete and on the disk."""

import os
import re
from collections.abc import Collection, Iterable
from pathlib import Path

INDEX = "model.safetensors.index.json"
WEIGHT_FILE = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors")


def write_atomically(path: Path, text: str) -> None:
    draft = path.with_name(f".{path.name}.{os.getpid()}.draft")
    try:
        with draft.open("w", encoding="utf-8") as file:
            file.write(text.rstrip("\n") + "\n")
            file.flush()
            os.fsync(file.fileno())  # Otherwise a power cut may leave the renamed file empty.
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def has_text(path: Path, text: str) -> bool:
    """Returns whether `write_atomically` would leave the file as it is."""
    return path.is_file() and path.read_bytes() == (text.rstrip("\n") + "\n").encode()


def superseded(old: Iterable[str], new: Collection[str]) -> list[str]:
    """Returns the files of an earlier export that must be removed before the new ones arrive.

    `transformers` would load an old `model.safetensors` in preference to a new index. The index is
    removed first and written last, so that a mixture of old and new shards never loads.
    """
    if not any(map(WEIGHT_FILE.fullmatch, new)):
        return []
    names = (n for n in old if n == INDEX or (WEIGHT_FILE.fullmatch(n) and n not in new))
    return sorted(names, key=lambda name: name != INDEX)


def publish(staging_dir: Path, folder: Path) -> None:
    """Moves the files of `staging_dir` into `folder`. The user's own files there stay."""
    files = [file for file in staging_dir.rglob("*") if file.is_file()]
    for file in files:
        with file.open("rb") as opened:
            os.fsync(opened.fileno())
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        staging_dir.rename(folder)
        return
    for name in superseded((file.name for file in folder.iterdir()), {f.name for f in files}):
        (folder / name).unlink()
    for file in sorted(files, key=lambda file: file.name == INDEX):
        target = folder / file.relative_to(staging_dir)
        target.parent.mkdir(parents=True, exist_ok=True)
        file.replace(target)
