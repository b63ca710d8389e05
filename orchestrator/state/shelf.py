"""A run's folder of checkpoints. One gets its name only when it is whole, by a rename."""

import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from strategies import UserError

VERSION = 1
MANIFEST = "checkpoint.json"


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


@dataclass(frozen=True)
class Shelf:
    folder: Path
    run_id: str
    keep: int

    def newest(self) -> Path | None:
        whole = self.whole()
        if any(_manifest(checkpoint).get("run") != self.run_id for checkpoint in whole):
            raise UserError(
                f"{self.folder} holds checkpoints of another run. Choose another checkpoint.dir."
            )
        return whole[-1] if whole else None

    def draft(self, step: int, attempt: str) -> Path:
        """Where ranks write. A late rank of an earlier attempt cannot write into the same one."""
        return self.folder / f".draft-{self.run_id}-{attempt}-{step}"

    def publish(self, draft: Path, progress: Progress) -> Path:
        """Names a sealed draft, and only then removes the checkpoints that are too many."""
        with (draft / MANIFEST).open("w") as file:
            json.dump({"version": VERSION, "run": self.run_id, **asdict(progress)}, file, indent=2)
            file.flush()
            os.fsync(file.fileno())
        checkpoint = draft.rename(self.folder / f"step-{progress.step:08d}")
        folder = os.open(self.folder, os.O_RDONLY)
        os.fsync(folder)
        os.close(folder)
        for old in self.whole()[: -self.keep]:
            with suppress(OSError):  # one too many is no reason to end a run
                shutil.rmtree(old.rename(self.draft(0, uuid.uuid4().hex)))
        return checkpoint

    @contextmanager
    def marked(self) -> Iterator[Path]:
        """A new file in the folder. A node that sees it shares the folder with the driver."""
        marker = self.folder / f".marker-{uuid.uuid4().hex}"
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            for old in self.folder.glob(".marker-*"):
                old.unlink()
            marker.touch()
        except OSError as error:
            raise UserError(
                f"Cannot write to {self.folder}: {error.strerror}. Set checkpoint.dir."
            ) from None
        try:
            yield marker
        finally:
            marker.unlink(missing_ok=True)
            with suppress(OSError):
                self.folder.rmdir()  # only if nothing was saved

    def discard_drafts(self) -> None:
        for draft in self.folder.glob(f".draft-{self.run_id}-*"):
            shutil.rmtree(draft, ignore_errors=True)

    def whole(self) -> list[Path]:
        named = (
            path for path in self.folder.glob("step-*") if re.fullmatch(r"step-\d+", path.name)
        )
        return sorted(named, key=lambda path: int(path.name.removeprefix("step-")))


def checkpoint_in(path: Path) -> Path:
    """The checkpoint itself, or the newest of a run or of a folder of them."""
    for folder in (path, path / "checkpoints"):
        if found := [folder] if (folder / MANIFEST).exists() else Shelf(folder, "", 1).whole():
            return found[-1]
    raise UserError(
        f"checkpoint.load={path} holds no checkpoint. Give a run's folder or one of its "
        "checkpoints. For a Hugging Face folder, set model.path."
    )


def read_progress(checkpoint: Path) -> Progress:
    manifest = _manifest(checkpoint)
    return Progress(**{name: manifest[name] for name in vars(Progress())})


def _manifest(checkpoint: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((checkpoint / MANIFEST).read_bytes())
        version = manifest["version"]
    except (OSError, ValueError, KeyError):
        raise UserError(
            f"The checkpoint {checkpoint} is damaged: {MANIFEST} cannot be read. "
            "Move it away to resume from the one before."
        ) from None
    if version > VERSION:
        raise UserError(f"{checkpoint} has format {version}. Upgrade orchestrator to open it.")
    return manifest
