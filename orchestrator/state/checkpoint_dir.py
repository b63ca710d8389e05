"""This module manages a run's checkpoint directory. A checkpoint is listed only once committed."""

import glob
import os
import re
import shutil
import uuid
from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from orchestrator.common.storage import RetryPolicy, as_path, glob_files, is_url, storage_errors
from orchestrator.state.eval_history import EvalHistory
from orchestrator.state.manifest import (
    MANIFEST,
    METADATA,
    CorruptCheckpoint,
    TrainState,
    manifest_of,
    read_manifest,
    read_train_state,
)
from strategies import UserError

QUARANTINE_MARK, SUSPECT_MARK = "damaged", "suspect"
SEAL = "seal.json"  # A staging directory with this file is a draft. See `drafts`.
OWN_FILE = re.compile(r"(checkpoint|seal)\.json(\.part)?|\.metadata|__\d+_\d+\.(distcp|json)")


@dataclass(frozen=True)
class LocalCheckpointDir:
    """These checkpoints are on a file system, where a commit renames the staging directory."""

    folder: Path
    run_id: str
    keep: int
    base_seed: int = field(default=0, kw_only=True)
    """This seeds a LoRA run's base weights, if those are random."""
    retry: RetryPolicy = field(default=RetryPolicy(), kw_only=True)

    @staticmethod
    def at(
        path: str, run_id: str = "", keep: int = 1, timeout_s: float | None = 0
    ) -> "LocalCheckpointDir":
        if is_url(path):
            retry = RetryPolicy(is_remote=True, timeout_s=timeout_s)
            return S3CheckpointDir(as_path(path), run_id, keep, retry=retry)
        return LocalCheckpointDir(Path(path), run_id, keep)

    def _files(self, pattern: str) -> Iterator[Path]:
        return self.folder.glob(pattern)

    def list_complete(self) -> list[Path]:
        """Returns the checkpoints, oldest first. A folder of only the user's files is not one."""
        return [path for path in _sorted_by_step(self.folder.glob("step-*")) if _own_files(path)]

    def latest(self) -> Path | None:
        complete = self.list_complete()
        runs = set()
        for checkpoint in complete:
            try:
                runs.add((manifest := read_manifest(checkpoint))["run"])
                if manifest["step"] != step_of(checkpoint):
                    raise UserError(
                        f"{checkpoint} holds step {manifest['step']}. Rename it to "
                        f"{_folder_name(manifest['step'])}, or to a name of another form."
                    )
            except CorruptCheckpoint:
                # With an intact older checkpoint, loading this one fails and falls back later.
                if checkpoint == complete[-1] and not runs:
                    raise
        if runs - {self.run_id}:
            raise UserError(
                f"{self.folder} holds checkpoints of another run. Choose another checkpoint.dir."
            )
        return complete[-1] if complete else None

    def quarantine(self, checkpoint: Path, mark: str = QUARANTINE_MARK) -> Path:
        """Hides a corrupt checkpoint from the listing, and returns where its files are kept."""
        name = f"{mark}-{checkpoint.name}-{uuid.uuid4().hex[:4]}"
        return checkpoint.rename(self.folder / name)

    def staging_dir(self, step: int, attempt: str) -> Path:
        """Returns where ranks write. It names the attempt, so stale ranks cannot write into it."""
        return self.folder / f".draft-{self.run_id}-{attempt}-{step}"

    def staged_files(self, attempt: str, pattern: str) -> list[Path]:
        """Lists files in staging directories. Both arguments may have wildcards."""
        return list(self._files(f".draft-{self.run_id}-{attempt}-*/{pattern}"))

    def commit(self, staging_dir: Path, state: TrainState) -> Path:
        """Turns a fully written staging directory into a checkpoint, and then deletes old ones."""
        with (staging_dir / MANIFEST).open("w") as file:
            file.write(manifest_of(staging_dir, state, self.run_id, self.base_seed))
            file.flush()
            os.fsync(file.fileno())
        checkpoint = staging_dir.rename(self.folder / _folder_name(state.step))
        folder = os.open(self.folder, os.O_RDONLY)
        os.fsync(folder)
        os.close(folder)
        (checkpoint / SEAL).unlink(missing_ok=True)
        for old in self._expired():
            with suppress(OSError):  # Failing to delete an old checkpoint must not end the run.
                # The manifest goes last, so that the next commit finishes an interrupted removal.
                for path in sorted(_own_files(old), key=lambda path: path.name == MANIFEST):
                    path.unlink()
                old.rmdir()  # This fails if the user has put a file there.
        return checkpoint

    def _expired(self) -> list[Path]:
        """Returns the old checkpoints whose manifests show that this run wrote them there."""

        def is_own(checkpoint: Path) -> bool:
            with suppress(UserError):
                manifest = read_manifest(checkpoint)
                return (manifest["run"], manifest["step"]) == (self.run_id, step_of(checkpoint))
            return False

        own = list(filter(is_own, self.list_complete()))
        recent = own[-self.keep :]
        # A failed audit takes the run back to the newest checkpoint that is known to be good.
        good_step = (read_train_state(own[-1]).good_step if own else 0) or 0
        recent += [path for path in own if step_of(path) <= good_step][-1:]
        # The run may fall back to any of those, so the best step of each one stays too.
        best = {read_train_state(path).eval_history.kept_step for path in recent}
        old = (path for path in own if path not in recent and step_of(path) not in best)
        return [path for path in old if not path.is_symlink()]

    def check_names_are_free(self) -> None:
        """Raises if the user's files have a name that a later checkpoint may need."""
        last = step_of(self.latest())
        for path in _sorted_by_step(self.folder.glob("step-*")):
            if step_of(path) > last and (not path.is_dir() or any(path.iterdir())):
                raise UserError(
                    f"{path} is not a checkpoint, and the run may need its name. Move it away."
                )

    def discard(self, staging_dir: Path) -> None:
        shutil.rmtree(staging_dir, ignore_errors=True)

    def discard_staging_dirs(self, attempt: str = "*", spare: Container[Path] = ()) -> None:
        for staging_dir in self.folder.glob(f".draft-{self.run_id}-{attempt}-*"):
            if staging_dir not in spare:
                self.discard(staging_dir)

    def base_checkpoints(self) -> tuple[Path, ...]:
        """Returns the checkpoints that a LoRA run started from, as the run saves only adapters."""
        return tuple(sorted((m.parent for m in self._files(f"loaded-*/{MANIFEST}")), key=str))

    @contextmanager
    def marker_file(self) -> Iterator[Path]:
        """Creates a temporary file. A node that sees it shares this directory with the driver."""
        marker = self.folder / f".marker-{uuid.uuid4().hex}"
        try:
            with storage_errors(self.folder):
                make_folder(self.folder)
                for old in self.folder.glob(".marker-" + "[0-9a-f]" * 32):
                    old.unlink()
                marker.write_bytes(b"")
        except OSError as error:
            message = f"Cannot write to {self.folder}: {error.strerror}. Set checkpoint.dir."
            raise UserError(message) from None
        try:
            yield marker
        finally:
            with suppress(Exception):
                marker.unlink()


class S3CheckpointDir(LocalCheckpointDir):
    """These checkpoints are in an object store, where a commit only writes the manifest."""

    def _files(self, pattern: str) -> Iterator[Path]:
        folder: Any = self.folder
        root = folder.path.rstrip("/") + "/"
        names = glob_files(folder.fs, glob.escape(root) + pattern)
        return (folder / name.removeprefix(root) for name in names)

    def list_complete(self) -> list[Path]:
        return _sorted_by_step(manifest.parent for manifest in self._files(f"step-*/{MANIFEST}"))

    def quarantine(self, checkpoint: Path, mark: str = QUARANTINE_MARK) -> Path:
        (checkpoint / f"{mark}.json").write_bytes((checkpoint / MANIFEST).read_bytes())
        try:
            _delete_manifest(checkpoint)
        except PermissionError:
            raise UserError(
                f"{checkpoint} is {mark}, and the credentials do not allow deleting files. "
                f"Remove its {MANIFEST}, and resume."
            ) from None
        return checkpoint

    def staging_dir(self, step: int, attempt: str) -> Path:
        # An object store cannot rename, so the data stays in this subdirectory of the checkpoint.
        return self.folder / _folder_name(step) / f"{self.run_id}-{attempt}"

    def staged_files(self, attempt: str, pattern: str) -> list[Path]:
        return list(self._files(f"step-*/{self.run_id}-{attempt}/{pattern}"))

    def commit(self, staging_dir: Path, state: TrainState) -> Path:
        checkpoint = staging_dir.parent
        (checkpoint / METADATA).write_bytes((staging_dir / METADATA).read_bytes())
        manifest = manifest_of(staging_dir, state, self.run_id, self.base_seed)
        (checkpoint / MANIFEST).write_text(manifest)
        with suppress(PermissionError):
            (staging_dir / SEAL).unlink(missing_ok=True)
        for old in self._expired():
            with suppress(PermissionError):
                _delete_manifest(old)
                for name in (METADATA, f"{QUARANTINE_MARK}.json", f"{SUSPECT_MARK}.json"):
                    (old / name).unlink(missing_ok=True)
                for folder in {f.parent for f in self._files(f"{old.name}/{self.run_id}-*/*")}:
                    _remove(folder)
        return checkpoint

    def check_names_are_free(self) -> None:
        """An object store has no folders, so a checkpoint can share its name with other files."""

    def discard(self, staging_dir: Path) -> None:
        _remove(staging_dir)

    def discard_staging_dirs(self, attempt: str = "*", spare: Container[Path] = ()) -> None:
        staging_dirs = {file.parent for file in self.staged_files(attempt, "*")}
        # This pattern finds committed and quarantined checkpoints, whose data must stay.
        to_keep = {manifest.parent for manifest in self._files("step-*/*.json")}
        for staging_dir in staging_dirs:
            if staging_dir.parent not in to_keep and staging_dir not in spare:
                self.discard(staging_dir)


def make_folder(folder: Path) -> None:
    """Creates a local folder. It skips an object store, where mkdir could create a bucket."""
    if not is_url(str(folder)):
        folder.mkdir(parents=True, exist_ok=True)


def checkpoint_in(path: str) -> Path:
    """Returns `path` if it is a checkpoint, or else the one that its run exports.

    That is the best step if the run keeps it, and otherwise the newest one.
    """
    with storage_errors(path):
        if (as_path(path) / MANIFEST).exists():
            return as_path(path)
        for folder in (path, f"{path}/checkpoints"):
            if found := LocalCheckpointDir.at(folder).list_complete():
                return _best_or_newest(found)
    raise UserError(
        f"checkpoint.load={path} holds no checkpoint. Give a run's folder or one of its "
        "checkpoints. For a Hugging Face folder, set model.path."
    )


def _best_or_newest(checkpoints: Sequence[Path]) -> Path:
    if not (best := latest_history(checkpoints).kept_step):
        return checkpoints[-1]
    if found := next((path for path in checkpoints if step_of(path) == best), None):
        return found
    raise UserError(
        f"Step {best} has the lowest held-out loss, but its checkpoint is no longer in "
        f"{checkpoints[-1].parent}. Set checkpoint.load to one of the checkpoints there."
    )


def latest_history(checkpoints: Sequence[Path]) -> EvalHistory:
    """Returns the evaluations that the newest intact checkpoint records."""
    for checkpoint in reversed(checkpoints):
        with suppress(CorruptCheckpoint):
            return read_train_state(checkpoint).eval_history
    return EvalHistory()


def step_of(checkpoint: Path | None) -> int:
    return int(checkpoint.name.removeprefix("step-")) if checkpoint else 0


def _folder_name(step: int) -> str:
    return f"step-{step:08d}"


def _sorted_by_step(folders: Iterator[Path]) -> list[Path]:
    """Sorts the folders that are named as `_folder_name` does. A user's `step-10` is left out."""
    named = (path for path in folders if re.fullmatch(r"step-(\d{8}|[1-9]\d{8,})", path.name))
    return sorted(named, key=step_of)


def _own_files(checkpoint: Path) -> list[Path]:
    with suppress(FileNotFoundError, NotADirectoryError):
        return [file for file in checkpoint.iterdir() if OWN_FILE.fullmatch(file.name)]
    return []


def _delete_manifest(checkpoint: Any) -> None:
    """Deletes the manifest. Unlike `unlink`, this raises an error if permission is denied."""
    checkpoint.fs.rm_file((checkpoint / MANIFEST).path)


def _remove(folder: Any) -> None:
    with suppress(FileNotFoundError, PermissionError):
        folder.fs.rm(glob.escape(folder.path), recursive=True)
