"""One checkpoint, in the format of `torch.distributed.checkpoint`.

Ranks write and read their own boxes without talking to each other, a bounded part at a time.
"""

import errno
import io
import json
import os
import pickle
import zipfile
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import IO, Any

import torch
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint.filesystem import _StorageInfo

from orchestrator.config.places import is_url
from orchestrator.state.boxes import Box
from orchestrator.state.manifest import METADATA, Damaged, Progress, read_metadata, read_progress
from orchestrator.state.shelf import make_folder
from orchestrator.state.uploads import ConcurrentUploads
from strategies import UserError

PART_BYTES = 64 * 2**20
FILE_BYTES = 4 * 2**30
OBJECT_BYTES = 32 * 2**20
"""A rank begins a new file on a disk, or a new object in S3, after about this many bytes."""
CONNECTIONS = 8
"""How many objects a rank uploads at once. botocore's pool has 10 connections."""


def write_boxes(folder: Path, rank: int, boxes: Iterable[Box]) -> None:
    """Writes one rank's files, and then a list of what is in them for `seal`."""
    make_folder(folder)
    is_remote, entries = is_url(str(folder)), []
    parts = (part for box in boxes for part in box.in_parts(PART_BYTES))
    with ConcurrentUploads(CONNECTIONS) as uploads:
        for number, some in _in_files(parts, OBJECT_BYTES if is_remote else FILE_BYTES):
            path = folder / f"__{rank}_{number}.distcp"
            with uploads.open(path) if is_remote else path.open("wb") as file:
                entries += [(path.name, *_write_part(part, file)) for part in some]
                _to_disk(file)
    _listing(folder, rank).write_text(json.dumps(entries) + "\n")


def _in_files(parts: Iterable[Box], file_bytes: int) -> Iterator[tuple[int, Iterator[Box]]]:
    written = 0

    def number_of_file(part: Box) -> int:
        nonlocal written
        start, written = written, written + part.data.nbytes
        return start // file_bytes

    return groupby(parts, number_of_file)


def _write_part(part: Box, file: IO[bytes]) -> tuple[Any, ...]:
    # Through memory: torch.save would hide a full disk behind an error of its own.
    encoded = io.BytesIO()
    torch.save(part.data.to("cpu", copy=True).contiguous(), encoded)
    where = (part.offset, tuple(part.data.shape), file.tell(), encoded.tell())
    file.write(encoded.getbuffer())
    return part.name, part.shape, str(part.data.dtype), *where


def write_alone(folder: Path, boxes: Iterable[Box]) -> None:
    """A whole state from one process, sealed."""
    write_boxes(folder, 0, boxes)
    seal(folder, 1)


def seal(folder: Path, ranks: int) -> None:
    """Joins all ranks' lists into the metadata. Call it once, when every rank has written."""
    tensors: dict[str, Any] = {}
    places = {}
    listings = [_listing(folder, rank) for rank in range(ranks)]
    with ThreadPoolExecutor(16) as pool:
        texts = list(pool.map(lambda listing: listing.read_text(), listings))
    if not all(text.endswith("\n") for text in texts):
        raise FileNotFoundError(errno.ENOENT, "a rank's list is cut short")
    inside = f"{folder.name}/" if is_url(str(folder)) else ""  # a store cannot rename a draft
    for text in texts:
        for file_name, name, shape, dtype, offset, size, start, length in json.loads(text):
            properties = dcp.TensorProperties(getattr(torch, dtype.removeprefix("torch.")))
            tensors.setdefault(name, dcp.TensorStorageMetadata(properties, torch.Size(shape), []))
            tensors[name].chunks.append(dcp.ChunkStorageMetadata(*map(torch.Size, (offset, size))))
            places[dcp.MetadataIndex(name, offset)] = _StorageInfo(
                inside + file_name, start, length
            )
    with (folder / METADATA).open("wb") as file:
        pickle.dump(dcp.Metadata(tensors, storage_data=places, version="1.0.0"), file)
        _to_disk(file)
    with suppress(Exception):  # or a second try would miss them
        for listing in listings:
            listing.unlink()


class Checkpoint:
    """Fills any box from a checkpoint that was written under any layout."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.progress: Progress = read_progress(folder)
        try:
            self._metadata = _MetadataUnpickler(io.BytesIO(read_metadata(folder))).load()
        except (EOFError, pickle.UnpicklingError) as error:
            raise Damaged(folder, str(error)) from None

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tuple(t.size) for name, t in self._metadata.state_dict_metadata.items()}

    def fill_all(self, boxes: Iterable[Box]) -> None:
        for box in boxes:
            self.fill(box)

    def fill(self, box: Box) -> None:
        tensor = self._metadata.state_dict_metadata.get(box.name)
        if tensor is None or tensor.size != box.shape:
            raise UserError(
                f"The checkpoint {self._folder} is of another model: it has no {box.name} of shape "
                f"{box.shape}. Put the model's config, its code and transformers back as they were."
            )
        filled = 0
        for chunk in tensor.chunks:
            if common := box.overlap(chunk.offsets, chunk.sizes):
                here, there = common
                filled += box.data[here].copy_(self._read(box.name, chunk.offsets)[there]).numel()
        if filled != box.data.numel():
            raise Damaged(self._folder, f"a part of {box.name} is missing")

    def _read(self, name: str, offset: torch.Size) -> torch.Tensor:
        place = self._metadata.storage_data[dcp.MetadataIndex(name, offset)]
        try:
            part = _bytes_of(self._folder / place.relative_path, place.offset, place.length)
        except OSError as error:
            # A store says EINVAL of a range that is past the end.
            if not isinstance(error, FileNotFoundError) and error.errno != errno.EINVAL:
                raise
            part = b""
        with suppress(Exception):  # what a changed byte raises depends on where it is
            # torch.save writes a zip file with checksums, and torch.load does not look at them.
            if not zipfile.ZipFile(io.BytesIO(part)).testzip():
                return torch.load(io.BytesIO(part), weights_only=True)
        reason = f"{place.relative_path} is missing, cut short or changed"
        raise Damaged(self._folder, reason, (name, offset))

    @classmethod
    def confirms(cls, damage: Damaged) -> bool:
        """Whether this process finds it too. If not, the fault is with the node that found it."""
        try:
            checkpoint = cls(damage.checkpoint)
            if damage.part:
                checkpoint._read(*damage.part)
        except Damaged:
            return True
        return False


class _MetadataUnpickler(pickle.Unpickler):
    """Admits the classes of torch's metadata, so that a checkpoint cannot run code."""

    def find_class(self, module: str, name: str) -> Any:
        if (
            (module == dcp.__name__ and name in {*dcp.__all__, "_MEM_FORMAT_ENCODING"})
            or (module, name) == (_StorageInfo.__module__, _StorageInfo.__name__)
            or (module, name) in {("torch", "Size"), ("torch.serialization", "_get_layout")}
            or (module == "torch" and isinstance(vars(torch).get(name), torch.dtype))
        ):
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"its metadata asks for {module}.{name}")


def _listing(folder: Path, rank: int) -> Path:
    return folder / f"__{rank}_0.json"


def _bytes_of(path: Any, start: int, length: int) -> bytes:
    if is_url(str(path)):
        return path.fs.cat_file(path.path, start=start, end=start + length)
    with path.open("rb") as file:
        return os.pread(file.fileno(), length, start)


def _to_disk(file: IO[bytes]) -> None:
    if isinstance(file, io.BufferedWriter):  # a store has it once it is closed
        file.flush()
        os.fsync(file.fileno())
