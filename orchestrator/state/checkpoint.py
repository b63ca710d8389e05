"""This module writes and reads one checkpoint, in the format of `torch.distributed.checkpoint`.

Each rank reads and writes its shards without collectives, in parts of at most `PART_BYTES`.
"""

import errno
import io
import json
import os
import pickle
import zipfile
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import IO, Any

import torch
from torch.distributed.checkpoint import metadata as dcp

from orchestrator.common.progress import advance
from orchestrator.common.storage import is_url
from orchestrator.state.checkpoint_dir import make_folder
from orchestrator.state.manifest import METADATA, CorruptCheckpoint, read_metadata, read_train_state
from orchestrator.state.shards import TensorShard
from orchestrator.state.snapshot_index import ShardMetadata
from orchestrator.state.uploads import ConcurrentUploads
from strategies import UserError
from strategies.torch_internals import CHECKPOINT_METADATA_GLOBALS, storage_info

PART_BYTES = 64 * 2**20
SYNC_BYTES = 256 * 2**20  # One fsync of a whole file could outlast the hang timeout.
FILE_BYTES = 4 * 2**30
OBJECT_BYTES = 32 * 2**20
"""A rank starts a new file after about `FILE_BYTES` on a disk, or `OBJECT_BYTES` in S3."""
CONNECTIONS = 8  # A rank uploads this many objects at once. botocore's pool has 10 connections.


def write_shards(folder: Path, rank: int, shards: Iterable[TensorShard]) -> None:
    """Writes one rank's data files, and then a listing of their contents for `write_metadata`."""
    make_folder(folder)
    is_remote, entries, written = is_url(str(folder)), [], 0

    def file_number(part: TensorShard) -> int:
        nonlocal written
        start, written = written, written + part.data.nbytes
        return start // (OBJECT_BYTES if is_remote else FILE_BYTES)

    parts = (part for shard in shards for part in shard.in_parts(PART_BYTES))
    with ConcurrentUploads(CONNECTIONS) as uploads:
        for number, file_parts in groupby(parts, file_number):
            path = folder / f"__{rank}_{number}.distcp"
            with uploads.open(path) if is_remote else path.open("wb") as file:
                entries += [(path.name, *_write_part(part, file)) for part in file_parts]
                _fsync(file)
    _listing_path(folder, rank).write_text(json.dumps(entries) + "\n")


def _write_part(part: TensorShard, file: IO[bytes]) -> tuple[ShardMetadata, int, int]:
    """Appends the part to the file. Returns its metadata, and its start and length in bytes."""
    # Serialise into memory first, because torch.save hides a full disk behind another error.
    encoded, start = io.BytesIO(), file.tell()
    torch.save(part.data.to("cpu", copy=True).contiguous(), encoded)
    length = file.write(encoded.getbuffer())
    if (start + length) // SYNC_BYTES > start // SYNC_BYTES:
        _fsync(file)
    advance()
    return part.metadata, start, length


def write_single_process(folder: Path, shards: Iterable[TensorShard]) -> None:
    write_shards(folder, 0, shards)
    write_metadata(folder, 1)


def write_metadata(folder: Path, ranks: int) -> None:
    """Merges all ranks' listings into the metadata. Call it once, after every rank has written."""
    tensors: dict[str, Any] = {}
    locations = {}
    listings = [_listing_path(folder, rank) for rank in range(ranks)]
    with ThreadPoolExecutor(16) as pool:
        texts = list(pool.map(lambda listing: listing.read_text(), listings))
    if not all(text.endswith("\n") for text in texts):
        raise FileNotFoundError(errno.ENOENT, "a rank's listing is truncated")
    # In an object store, the data stays in the staging subdirectory.
    prefix = f"{folder.name}/" if is_url(str(folder)) else ""
    for text in texts:
        for file_name, fields, start, length in json.loads(text):
            part = ShardMetadata(*fields)
            shape, offset, size = map(torch.Size, (part.shape, part.offset, part.size))
            properties = dcp.TensorProperties(getattr(torch, part.dtype))
            tensors.setdefault(part.name, dcp.TensorStorageMetadata(properties, shape, []))
            tensors[part.name].chunks.append(dcp.ChunkStorageMetadata(offset, size))
            index = dcp.MetadataIndex(part.name, offset)
            locations[index] = storage_info(prefix + file_name, start, length)
    with (folder / METADATA).open("wb") as file:
        pickle.dump(dcp.Metadata(tensors, storage_data=locations, version="1.0.0"), file)
        _fsync(file)
    with suppress(Exception):  # An error here would cause a retry, with some listings gone.
        for listing in listings:
            listing.unlink()


class Checkpoint:
    """This class loads any shard from a checkpoint, whichever layout wrote the checkpoint."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.state = read_train_state(folder)
        content = read_metadata(folder)
        try:
            self._metadata = _MetadataUnpickler(io.BytesIO(content)).load()
            self.shapes()
        except Exception as error:  # The oldest checkpoints have no checksum of this file.
            raise CorruptCheckpoint(folder, f"{METADATA} cannot be read ({error})") from None

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tuple(t.size) for name, t in self._metadata.state_dict_metadata.items()}

    def load_all(self, shards: Iterable[TensorShard]) -> None:
        for shard in shards:
            self.load_into(shard)

    def load_into(self, shard: TensorShard) -> None:
        tensor = self._metadata.state_dict_metadata.get(shard.name)
        if tensor is None or tensor.size != shard.shape:
            raise UserError(
                f"{self._folder} is a checkpoint of another model: it has no {shard.name} "
                f"of shape {shard.shape}. Restore the model's config and code, and the version "
                "of transformers, that the run started with."
            )
        filled = 0
        for chunk in tensor.chunks:
            if common := shard.overlap(chunk.offsets, chunk.sizes):
                here, there = common
                values = self._read(shard.name, chunk.offsets)[there]
                filled += shard.data[here].copy_(values).numel()
                advance()
        if filled != shard.data.numel():
            raise CorruptCheckpoint(self._folder, f"a part of {shard.name} is missing")

    def _read(self, name: str, offset: torch.Size) -> torch.Tensor:
        if not (location := self._metadata.storage_data.get(dcp.MetadataIndex(name, offset))):
            raise CorruptCheckpoint(self._folder, f"a part of {name} is missing", (name, offset))
        path = self._folder / location.relative_path
        try:
            part = _read_range(path, location.offset, location.length)
        except OSError as error:
            # An object store raises EINVAL for a range that is past the end of the object.
            if not isinstance(error, FileNotFoundError) and error.errno != errno.EINVAL:
                raise
            part = b""
        with suppress(Exception):  # A changed byte can raise almost any exception.
            # torch.save writes a zip file with checksums, and torch.load does not verify them.
            if not zipfile.ZipFile(io.BytesIO(part)).testzip():
                return torch.load(io.BytesIO(part), weights_only=True)
        reason = f"{location.relative_path} is missing, cut short or changed"
        raise CorruptCheckpoint(self._folder, reason, (name, offset))

    @classmethod
    def confirms(cls, corruption: CorruptCheckpoint) -> bool:
        """Returns whether this process sees the damage too. If not, the first reader is faulty."""
        try:
            checkpoint = cls(corruption.checkpoint)
            if corruption.part:
                checkpoint._read(*corruption.part)
        except CorruptCheckpoint:
            return True
        return False


class _MetadataUnpickler(pickle.Unpickler):
    """This unpickler allows only torch's metadata classes, so a checkpoint cannot run code."""

    def find_class(self, module: str, name: str) -> Any:
        if (
            (module == dcp.__name__ and name in dcp.__all__)
            or (module, name) in CHECKPOINT_METADATA_GLOBALS
            or (module, name) == ("torch", "Size")
            or (module == "torch" and isinstance(vars(torch).get(name), torch.dtype))
        ):
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"its metadata asks for {module}.{name}")


def _listing_path(folder: Path, rank: int) -> Path:
    return folder / f"__{rank}_0.json"


def _read_range(path: Any, start: int, length: int) -> bytes:
    if is_url(str(path)):
        return path.fs.cat_file(path.path, start=start, end=start + length)
    with path.open("rb") as file:
        return os.pread(file.fileno(), length, start)


def _fsync(file: IO[bytes]) -> None:
    if isinstance(file, io.BufferedWriter):  # An upload needs no fsync.
        file.flush()
        os.fsync(file.fileno())
