"""This module lists the files of a `data.path`: a file, folder, glob, URL or Hub dataset id."""

import glob
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any
from zipfile import BadZipFile

from fsspec.core import url_to_fs
from fsspec.implementations.zip import ZipFileSystem

from orchestrator.common.secrets import require_secrets, without_secrets
from orchestrator.common.storage import as_path, check_bucket, glob_files, is_hub_id
from orchestrator.data.files import selection
from orchestrator.data.files.file import KINDS, DataFile, read_errors
from orchestrator.data.files.outputs import outputs
from orchestrator.data.files.selection import Files
from orchestrator.data.released import files as released
from orchestrator.data.version import VERSION
from strategies import UserError

UNSUPPORTED = {".xlsx", ".xls", ".ods", ".pdf", ".docx", ".tar", ".tgz", ".pkl", ".pickle", ".pt"}
PARALLEL_LISTINGS = 8


@dataclass(frozen=True)
class DataSource:
    path: str
    files: list[DataFile]
    ignored: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class _Listing:
    """This holds what a folder or a pattern has, by the paths below its root."""

    files: Files
    names: list[str]  # For a pattern, this also has the files beside those that match.
    is_pattern: bool = False


def locate(
    paths: str | tuple[str, ...] | None, *, for_eval: bool = False, version: int = VERSION
) -> list[DataSource]:
    """Returns each path's files: a folder's train split, or its other splits if `for_eval`."""
    sources: list[DataSource] = []
    seen: set[str] = set()
    for path in [paths] if isinstance(paths, str) else paths or ():
        require_secrets("data.eval_path" if for_eval else "data.path", path)
        with read_errors(path):
            sources.append(_source(path, for_eval, version))
        for file in sources[-1].files:
            if file.suffix in UNSUPPORTED:
                raise UserError(
                    f"{file.name}: {file.suffix} files are not supported. "
                    "Save the data as text, JSON, CSV, Parquet or Arrow."
                )
        if again := [file.name for file in sources[-1].files if file.identity in seen]:
            names = selection.some([without_secrets(name) for name in again])
            sources[-1].warnings.append(f"Named more than once, and so read again: {names}")
        seen |= {file.identity for file in sources[-1].files}
    return sources


def _source(path: str, for_eval: bool, version: int) -> DataSource:
    found = _list(path)
    if version <= released.LAST_VERSION:
        files = [found] if isinstance(found, DataFile) else []
        if isinstance(found, _Listing):
            files = released.choose(found.files, found.names, found.is_pattern, for_eval)
        source = DataSource(
            path, [released.File(f.name, f.filesystem, f.info, f.is_named) for f in files]
        )
    elif isinstance(found, DataFile):
        source = DataSource(path, [found])
    else:
        source = _choose(path, found, for_eval)
    if not source.files:
        left_out = f" It leaves out {selection.some(source.ignored)}." if source.ignored else ""
        raise UserError(
            f"{path} has no file of data that ends in {', '.join(KINDS)}.{left_out} Name a file "
            "to have it read. For other text files give a glob, such as 'FOLDER/**/*.py'."
        )
    return source


def _choose(path: str, listing: _Listing, for_eval: bool) -> DataSource:
    written = outputs(listing.names)
    files = {name: file for name, file in listing.files.items() if name not in written}
    if listing.is_pattern:
        chosen, warnings = _choose_matches(files, for_eval)
    else:
        chosen, warnings = selection.choose(files, for_eval)
    left_out = [name for name in listing.files if name not in chosen]
    ignored = {written.get(n, n) for n in left_out if not selection.goes_without_saying(n, files)}
    return DataSource(path, list(chosen.values()), sorted(ignored), warnings)


def _choose_matches(files: Files, for_eval: bool) -> tuple[Files, list[str]]:
    """A pattern is the way to read files whatever they are called, so most names only warn."""
    files = {n: file for n, file in files.items() if not selection.TEMPORARY.fullmatch(n)} or files
    files, warnings = selection.without_copies(files, selection.exact_copies(files))
    rows = {name: file for name, file in files.items() if file.suffix in KINDS}
    splits = selection.splits_of(rows)
    doubts = {
        "training data" if for_eval else "held-out data": [
            name for name, split in splits.items() if (split == "train") == for_eval
        ],
        "notes": list(filter(selection.is_never_data, rows)),
        "a copy": list(selection.likely_copies(rows)),
    }
    for what, names in doubts.items():
        if 0 < len(names) < len(files):
            warnings.append(f"The pattern also reads {selection.some(names)}, named like {what}")
    return files, warnings


def _list(path: str) -> DataFile | _Listing:
    url = f"hf://datasets/{path}" if is_hub_id(path) else path
    check_bucket(url)
    options = getattr(as_path(url), "storage_options", {}) if url.startswith("s3://") else {}
    filesystem, inner = url_to_fs(url, **options)
    prefix = url.partition("://")[0] + "://" if "://" in url and not _is_web(url) else ""
    try:
        info = filesystem.info(inner)
    except FileNotFoundError as error:
        if _is_web(path) or not glob.has_magic(inner):
            raise UserError(_not_found_message(path, error.__cause__)) from None
        if not (matches := _matches(prefix, filesystem, inner)).files:
            raise UserError(f"No file matches {path}. Check the pattern.") from None
        return matches
    if info["type"] == "directory":
        return _folder(path, filesystem, inner)
    if (info := _follow_link(filesystem, info))["type"] != "file":
        raise UserError(f"{path} is not a regular file. Save the data to a file first.")
    if (file := DataFile(path, filesystem, info)).suffix != ".zip":
        return file
    try:
        return _folder(path, ZipFileSystem(file.open()), "")
    except BadZipFile:
        raise UserError(f"{path} is not a complete zip archive. Copy or fetch it again.") from None


def _folder(path: str, filesystem: Any, inner: str) -> _Listing:
    files = {}
    for name, info in sorted(filesystem.find(inner, detail=True).items()):
        relative = name.removeprefix(inner).lstrip("/")
        files[relative] = _listed(f"{path.rstrip('/')}/{relative}", filesystem, info)
    return _Listing(files, list(files))


def _matches(prefix: str, filesystem: Any, pattern: str) -> _Listing:
    root = "".join(re.split(r"[*?[]", pattern)[0].rpartition("/")[:2])
    files = {}
    for name, info in sorted(glob_files(filesystem, pattern).items()):
        if (file := _listed(prefix + name, filesystem, info)).info["type"] == "file":
            files[name.removeprefix(root)] = file
    folders = {str(root / parent) for name in files for parent in PurePosixPath(name).parents}
    with ThreadPoolExecutor(PARALLEL_LISTINGS) as pool:
        listings = pool.map(lambda folder: filesystem.ls(folder, detail=False), folders)
        beside = {name.removeprefix(root) for listing in listings for name in listing}
    return _Listing(files, list(beside | files.keys()), is_pattern=True)


def _listed(name: str, filesystem: Any, info: dict[str, Any]) -> DataFile:
    """A broken link is an error only if it is read. W&B and editors leave such links behind."""
    if info.get("islink") and not filesystem.exists(info["name"]):
        info = info | {"type": "file", "islink": False}
    return DataFile(name, filesystem, _follow_link(filesystem, info), is_named=False)


def _follow_link(filesystem: Any, info: dict[str, Any]) -> dict[str, Any]:
    """Returns the info of a symbolic link's target, because a listing describes the link itself."""
    return filesystem.info(info["name"]) if info.get("islink") else info


def _is_web(path: str) -> bool:
    return path.startswith(("http://", "https://"))


def _not_found_message(path: str, cause: BaseException | None) -> str:
    if is_hub_id(path):
        return (
            f"{path} is neither a file nor a data set on the Hugging Face Hub. "
            "Check the name; for a private or gated data set, set HF_TOKEN."
        )
    if _is_web(path) and cause:
        return f"Cannot fetch {path}: {cause}. Check the URL."
    return f"{path} does not exist. Give a file, a folder, a glob, a URL or a Hub id."
