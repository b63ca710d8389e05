"""A checkpoint's `checkpoint.json`: what it says, and whether that can be trusted."""

import json
import zlib
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from strategies import UserError

VERSION = 1
MANIFEST, METADATA = "checkpoint.json", ".metadata"


@dataclass(frozen=True)
class Progress:
    """All the state of a run that is not a tensor."""

    step: int = 0
    updates: int = 0
    """Adam's step count: the steps whose gradient was finite."""
    loss_scale: float = 1.0
    clean_steps: int = 0
    """Since the loss scale last changed."""
    bad_steps: int = 0
    """In a row, with a gradient that was not finite and no loss scale to blame."""


class Damaged(UserError):
    """A file of a checkpoint is missing, cut short or changed."""

    def __init__(self, checkpoint: Path, reason: str, part: Any = None) -> None:
        """`part` is the name and the offset of the tensor that it was found in, if in one."""
        super().__init__(checkpoint, reason, part)
        self.checkpoint, self.reason, self.part = checkpoint, reason, part

    def __str__(self) -> str:
        return f"The checkpoint {self.checkpoint} is damaged: {self.reason}."


def manifest_of(draft: Path, progress: Progress, run_id: str, base_seed: int) -> str:
    """Its checksum covers its own fields and the metadata. Each tensor has a checksum too."""
    fields = {"version": VERSION, "run": run_id, "base_seed": base_seed} | asdict(progress)
    fields["metadata_crc32"] = zlib.crc32((draft / METADATA).read_bytes())
    return json.dumps(fields | {"crc32": _checksum(fields)}, indent=2)


def read_manifest(checkpoint: Path) -> dict[str, Any]:
    try:
        fields = json.loads((checkpoint / MANIFEST).read_bytes())
        stated = fields.pop("crc32", None)  # the first checkpoints of this format have none
        if (stated is not None or "metadata_crc32" in fields) and stated != _checksum(fields):
            raise Damaged(checkpoint, f"{MANIFEST} has changed")
        is_newer = fields["version"] > VERSION
    except (FileNotFoundError, ValueError, LookupError, TypeError, AttributeError):
        raise Damaged(checkpoint, f"{MANIFEST} cannot be read") from None
    if is_newer:
        raise UserError(
            f"{checkpoint} has format {fields['version']}. Upgrade orchestrator to open it."
        )
    return fields


def read_progress(checkpoint: Path) -> Progress:
    fields = read_manifest(checkpoint)
    return Progress(**{name: fields[name] for name in vars(Progress())})


def read_metadata(checkpoint: Path) -> bytes:
    try:
        metadata = (checkpoint / METADATA).read_bytes()
    except FileNotFoundError:
        raise Damaged(checkpoint, f"{METADATA} is missing") from None
    if read_manifest(checkpoint).get("metadata_crc32") not in (None, zlib.crc32(metadata)):
        raise Damaged(checkpoint, f"{METADATA} has changed")
    return metadata


def _checksum(fields: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(fields, sort_keys=True).encode())
