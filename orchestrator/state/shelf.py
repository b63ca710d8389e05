"""A run's folder of checkpoints. One counts only once it is whole."""

import glob
import os
import re
import shutil
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from orchestrator.config.places import is_url, matching, patiently, place, reaching
from orchestrator.state.manifest import (
    MANIFEST,
    METADATA,
    Damaged,
    Progress,
    manifest_of,
    read_manifest,
)
from strategies import UserError

SET_ASIDE = "damaged"
T = TypeVar("T")


@dataclass(frozen=True)
class Shelf:
    """On a file system. A draft gets its name by a rename."""

    folder: Path
    run_id: str
    keep: int
    base_seed: int = field(default=0, kw_only=True)
    """Of the weights under a LoRA run's adapters, where those are random."""
    may_be_down = False

    @staticmethod
    def at(path: str, run_id: str = "", keep: int = 1, patience: float | None = 0) -> "Shelf":
        if is_url(path):
            return StoreShelf(place(path), run_id, keep, patience)
        return Shelf(Path(path), run_id, keep)

    def patiently(self, work: Callable[[], T], sleep: Callable[[float], Any] = time.sleep) -> T:
        return work()

    def _files(self, pattern: str) -> Iterator[Path]:
        return self.folder.glob(pattern)

    def whole(self) -> list[Path]:
        return _by_step(self.folder.glob("step-*"))

    def newest(self) -> Path | None:
        whole = self.whole()
        runs = set()
        for checkpoint in whole:
            try:
                runs.add(read_manifest(checkpoint).get("run"))
            except Damaged:  # whoever comes to read it goes back to another, if there is one
                if checkpoint == whole[-1] and not runs:
                    raise
        if runs - {self.run_id}:
            raise UserError(
                f"{self.folder} holds checkpoints of another run. Choose another checkpoint.dir."
            )
        return whole[-1] if whole else None

    def set_aside(self, checkpoint: Path) -> Path:
        """It counts no more, and its files stay. Returns where they are."""
        name = f"{SET_ASIDE}-{checkpoint.name}-{uuid.uuid4().hex[:4]}"
        return checkpoint.rename(self.folder / name)

    def draft(self, step: int, attempt: str) -> Path:
        """Where ranks write. A late rank of an earlier attempt cannot write into the same one."""
        return self.folder / f".draft-{self.run_id}-{attempt}-{step}"

    def publish(self, draft: Path, progress: Progress) -> Path:
        """Names a sealed draft, and only then removes the checkpoints that are too many."""
        with (draft / MANIFEST).open("w") as file:
            file.write(manifest_of(draft, progress, self.run_id, self.base_seed))
            file.flush()
            os.fsync(file.fileno())
        checkpoint = draft.rename(self.folder / _name(progress.step))
        folder = os.open(self.folder, os.O_RDONLY)
        os.fsync(folder)
        os.close(folder)
        for old in self.whole()[: -self.keep]:
            with suppress(OSError):  # one too many is no reason to end a run
                shutil.rmtree(old.rename(self.draft(0, uuid.uuid4().hex)))
        return checkpoint

    def discard(self, draft: Path) -> None:
        shutil.rmtree(draft, ignore_errors=True)

    def discard_drafts(self, attempt: str = "*") -> None:
        for draft in self.folder.glob(f".draft-{self.run_id}-{attempt}-*"):
            self.discard(draft)

    def foundations(self) -> tuple[Path, ...]:
        """What a LoRA run has loaded. Its own checkpoints do not have that."""
        return tuple(sorted((m.parent for m in self._files(f"loaded-*/{MANIFEST}")), key=str))

    def found_on(self, checkpoints: tuple[Path, ...]) -> tuple[Path, ...]:
        """Makes copies of them, as their own run may remove them."""
        for number, checkpoint in enumerate(checkpoints):
            files = (file for file in checkpoint.rglob("*") if file.is_file())
            for file in sorted(files, key=lambda file: file.name == MANIFEST):
                _copy(
                    file,
                    self.folder / f"loaded-{number}" / str(file).removeprefix(f"{checkpoint}/"),
                )
        return self.foundations()[: len(checkpoints)]

    @contextmanager
    def marked(self) -> Iterator[Path]:
        """A new file in the folder. A node that sees it shares the folder with the driver."""
        marker = self.folder / f".marker-{uuid.uuid4().hex}"
        try:
            with reaching(self.folder):
                make_folder(self.folder)
                for old in self.folder.glob(".marker-*"):
                    old.unlink()
                marker.write_bytes(b"")
        except OSError as error:
            raise UserError(
                f"Cannot write to {self.folder}: {error.strerror}. Set checkpoint.dir."
            ) from None
        try:
            yield marker
        finally:
            with suppress(Exception):
                marker.unlink()
                os.rmdir(self.folder)  # noqa: PTH106  Only if it is local, and nothing was saved.


@dataclass(frozen=True)
class StoreShelf(Shelf):
    """In an object store, which cannot rename.

    A draft is a folder inside its checkpoint, and stays there. The manifest is written last.
    """

    patience: float | None
    may_be_down = True

    def patiently(self, work: Callable[[], T], sleep: Callable[[float], Any] = time.sleep) -> T:
        return patiently(work, self.patience, sleep)

    def _files(self, pattern: str) -> Iterator[Path]:
        folder: Any = self.folder
        root = folder.path.rstrip("/") + "/"
        names = matching(folder.fs, glob.escape(root) + pattern)
        return (folder / name.removeprefix(root) for name in names)

    def whole(self) -> list[Path]:
        return _by_step(manifest.parent for manifest in self._files(f"step-*/{MANIFEST}"))

    def set_aside(self, checkpoint: Path) -> Path:
        (checkpoint / f"{SET_ASIDE}.json").write_bytes((checkpoint / MANIFEST).read_bytes())
        try:
            _withdraw(checkpoint)
        except PermissionError:
            raise UserError(
                f"{checkpoint} is damaged, and the keys have no right to delete. Remove its "
                f"{MANIFEST}, and resume."
            ) from None
        return checkpoint

    def draft(self, step: int, attempt: str) -> Path:
        return self.folder / _name(step) / f"{self.run_id}-{attempt}"

    def publish(self, draft: Path, progress: Progress) -> Path:
        checkpoint = draft.parent
        (checkpoint / METADATA).write_bytes((draft / METADATA).read_bytes())
        (checkpoint / MANIFEST).write_text(
            manifest_of(draft, progress, self.run_id, self.base_seed)
        )
        for old in self.whole()[: -self.keep]:
            with suppress(PermissionError):
                _withdraw(old)
                _remove(old)
        return checkpoint

    def discard(self, draft: Path) -> None:
        _remove(draft)

    def discard_drafts(self, attempt: str = "*") -> None:
        drafts = {file.parent for file in self._files(f"step-*/{self.run_id}-{attempt}/*")}
        named = {manifest.parent for manifest in self._files("step-*/*.json")}  # or set aside
        for draft in drafts:
            if draft.parent not in named:
                self.discard(draft)


def make_folder(folder: Path) -> None:
    """A store has no folders, and asking for one there could make a bucket."""
    if not is_url(str(folder)):
        folder.mkdir(parents=True, exist_ok=True)


def checkpoint_in(path: str) -> Path:
    """The checkpoint itself, or the newest of a run or of a folder of them."""
    with reaching(path):
        if (place(path) / MANIFEST).exists():
            return place(path)
        if found := Shelf.at(path).whole() or Shelf.at(f"{path}/checkpoints").whole():
            return found[-1]
    raise UserError(
        f"checkpoint.load={path} holds no checkpoint. Give a run's folder or one of its "
        "checkpoints. For a Hugging Face folder, set model.path."
    )


def step_of(checkpoint: Path | None) -> int:
    return int(checkpoint.name.removeprefix("step-")) if checkpoint else 0


def _copy(file: Path, copy: Path) -> None:
    make_folder(copy.parent)
    copy.unlink(missing_ok=True)
    try:
        os.link(file, copy)
    except (OSError, TypeError):  # on another disk, or in a store
        with file.open("rb") as original, copy.open("wb") as target:
            shutil.copyfileobj(original, target, 2**24)


def _name(step: int) -> str:
    return f"step-{step:08d}"


def _by_step(folders: Iterator[Path]) -> list[Path]:
    named = (path for path in folders if re.fullmatch(r"step-\d+", path.name))
    return sorted(named, key=step_of)


def _withdraw(checkpoint: Any) -> None:
    """Unlike `unlink`, this raises if the store refuses."""
    checkpoint.fs.rm_file((checkpoint / MANIFEST).path)


def _remove(folder: Any) -> None:
    with suppress(FileNotFoundError, PermissionError):
        folder.fs.rm(glob.escape(folder.path), recursive=True)
