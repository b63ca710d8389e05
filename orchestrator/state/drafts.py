"""This module seals a staging directory, so that a later driver can tell that it is complete.

Normally the driver commits a staging directory as soon as rank 0 reports it. Workers that have no
driver seal it instead, and it is then a *draft*. The seal lists every file with its size, and holds
the lines of the run's logs that no driver has written.
"""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from orchestrator.common.checksum import checksum
from orchestrator.common.storage import is_url
from orchestrator.state.checkpoint_dir import SEAL, LocalCheckpointDir
from orchestrator.state.manifest import (
    MANIFEST,
    CorruptCheckpoint,
    TrainState,
    manifest_of,
    read_manifest,
    read_metadata,
    read_train_state,
)
from strategies import UserError

VERSION = 1
Line = dict[str, Any]


@dataclass(frozen=True)
class UnloggedLines:
    """These lines are for metrics.jsonl, events.jsonl and samples.jsonl. Each has a `step`."""

    metrics: Sequence[Line] = ()
    events: Sequence[Line] = ()
    samples: Sequence[Line] = ()
    """The answers in these lines are token ids, because a worker has no tokenizer."""

    def up_to(self, step: int) -> "UnloggedLines":
        logs = vars(self).values()
        return UnloggedLines(*([line for line in log if line["step"] <= step] for log in logs))

    def completed_by(self, other: "UnloggedLines") -> "UnloggedLines":
        """Adds the lines of `other` for the steps that have none here."""
        logs = []
        for own, others in zip(vars(self).values(), vars(other).values(), strict=True):
            steps = {line["step"] for line in own}
            lines = [*own, *(line for line in others if line["step"] not in steps)]
            logs.append(sorted(lines, key=lambda line: line["step"]))
        return UnloggedLines(*logs)


@dataclass(frozen=True)
class Seal:
    epoch: int  # This is the epoch of the workers' last driver.
    step: int = 0
    reason: str = ""
    """This says why the workers have ended. It is empty if they were still waiting for a driver."""
    lines: UnloggedLines = UnloggedLines()
    checked_step: int = 0  # The guards' last audit that passed was of this step, if it is not 0.
    is_spoiled: bool = False
    """If true, the guards found wrong numbers at this step, and the directory has no shards."""
    generation: int = -1  # This generation computed the state.
    sizes: dict[str, int] = field(default_factory=dict)


def seal(
    checkpoint_dir: LocalCheckpointDir, staging_dir: Path, state: TrainState, content: Seal
) -> None:
    """Seals a staging directory that has all shards and the metadata. It may be sealed again."""
    manifest = manifest_of(staging_dir, state, checkpoint_dir.run_id, checkpoint_dir.base_seed)
    write_whole(staging_dir / MANIFEST, manifest)
    write_seal(staging_dir, replace(content, step=state.step, sizes=_sizes(staging_dir)))


def write_seal(staging_dir: Path, content: Seal) -> None:
    content = replace(content, lines=content.lines.up_to(content.step))
    fields = json.loads(json.dumps({"version": VERSION} | asdict(content)))  # Keys become text.
    write_whole(staging_dir / SEAL, json.dumps(fields | {"crc32": checksum(fields)}))


def unseal(staging_dir: Path) -> None:
    """Turns a draft back into a staging directory, which the next driver removes."""
    with suppress(FileNotFoundError, PermissionError):
        (staging_dir / SEAL).unlink()


def read_seal(staging_dir: Path) -> Seal:
    try:
        fields = json.loads((staging_dir / SEAL).read_bytes())
        if fields.pop("crc32") != checksum(fields):
            raise CorruptCheckpoint(staging_dir, f"{SEAL} has changed")
        if (version := fields.pop("version")) > VERSION:
            raise UserError(f"{staging_dir} has format {version}. Upgrade orchestrator.")
        return Seal(**fields | {"lines": UnloggedLines(**fields["lines"])})
    except (FileNotFoundError, ValueError, LookupError, TypeError, AttributeError):
        raise CorruptCheckpoint(staging_dir, f"{SEAL} cannot be read") from None


def list_drafts(checkpoint_dir: LocalCheckpointDir) -> dict[Path, Seal]:
    """Returns the drafts whose seals are intact, oldest step first."""
    found = {}
    for file in checkpoint_dir.staged_files("*", SEAL):
        with suppress(CorruptCheckpoint):
            found[file.parent] = read_seal(file.parent)
    return dict(sorted(found.items(), key=lambda item: item[1].step))


def verify(staging_dir: Path, content: Seal) -> tuple[TrainState, int]:
    """Returns the draft's state and `base_seed`. Raises `CorruptCheckpoint` if it is incomplete.

    As with any checkpoint, the checksums inside the shards are verified when those are loaded.
    """
    read_metadata(staging_dir)
    sizes = _sizes(staging_dir)
    for name, size in content.sizes.items():
        if sizes.get(name) != size:
            raise CorruptCheckpoint(staging_dir, f"{name} is missing, or its size has changed")
    return read_train_state(staging_dir), read_manifest(staging_dir)["base_seed"]


def write_whole(path: Path, text: str) -> None:
    """Writes a file so that a reader sees all of it or none. An object store always does that."""
    if is_url(str(path)):
        path.write_text(text)
        return
    with (temporary := path.with_name(f"{path.name}.part")).open("w") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    temporary.replace(path)


def _sizes(staging_dir: Any) -> dict[str, int]:
    if is_url(str(staging_dir)):
        files = staging_dir.fs.ls(staging_dir.path, detail=True)
        sizes = {file["name"].rpartition("/")[2]: file["size"] for file in files}
        return {name: size for name, size in sizes.items() if name.endswith(".distcp")}
    return {file.name: file.stat().st_size for file in staging_dir.glob("*.distcp")}
