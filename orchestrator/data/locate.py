"""Which files a `data.path` means: it may be a file, a folder, a glob, a URL or a Hub id."""

import glob
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath
from typing import IO, Any, Literal

from fsspec.core import url_to_fs
from fsspec.implementations.zip import ZipFileSystem

from orchestrator.config.places import check_bucket, is_hub_id, matching, place
from strategies import UserError

Kind = Literal["text", "rows", "csv", "tsv", "parquet", "arrow"]
KINDS: dict[str, Kind] = {
    **dict.fromkeys((".txt", ".text", ".md", ".rst"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "rows"),
    **{".csv": "csv", ".tsv": "tsv", ".parquet": "parquet", ".pq": "parquet"},
    **dict.fromkeys((".arrow", ".feather"), "arrow"),
}
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zst": "zstd", ".zstd": "zstd"}
NOT_READ = {".xlsx", ".xls", ".ods", ".pdf", ".docx", ".tar", ".tgz", ".pkl", ".pickle", ".pt"}
NOT_DATA = re.compile(
    r"(.*/)?([.][^/]*|__MACOSX/.*|[.][^/]*/.*|(README|LICEN[CS]E)[^/]*"
    r"|(dataset_infos?|dataset_dict|state)[.]json)"
)
TRAINING = re.compile(r"(?<![a-z])train(?![a-z])", re.IGNORECASE)
HELD_OUT = re.compile(r"(?<![a-z])(test|val|valid|validation|dev|eval)(?![a-z])", re.IGNORECASE)


@dataclass(frozen=True)
class DataFile:
    name: str
    """As messages give it."""
    store: Any
    """Its `fsspec` file system."""
    facts: dict[str, Any]
    """What the store says of it."""
    is_named: bool = True
    """By the user, and not only found in a folder."""

    @property
    def size(self) -> int:
        return self.facts.get("size") or 0

    @property
    def compression(self) -> str | None:
        return COMPRESSIONS.get(self._suffixes[-1])

    @property
    def suffix(self) -> str:
        """Under that of the compression."""
        return self._suffixes[-2 if self.compression else -1]

    @property
    def kind(self) -> Kind:
        return KINDS.get(self.suffix, "text")

    def open(self) -> IO[bytes]:
        if "http" not in self.store.protocol:
            return self.store.open(self.facts["name"], "rb")
        copy = tempfile.TemporaryFile()  # noqa: SIM115  A web server need not let us seek.
        with self.store.open(self.facts["name"], "rb", block_size=0) as download:
            shutil.copyfileobj(download, copy)
        copy.seek(0)
        return copy

    @property
    def _suffixes(self) -> list[str]:
        path = self.name.partition("?")[0] if "http" in self.store.protocol else self.name
        return ["", *PurePosixPath(path.lower()).suffixes]


@dataclass(frozen=True)
class Source:
    """The files of one path, in the order of their names."""

    path: str
    files: list[DataFile]
    left_out: list[str] = field(default_factory=list)


def locate(paths: str | tuple[str, ...] | None, *, held_out: bool = False) -> list[Source]:
    """Of a folder with several splits, it takes those for training, or with `held_out` the rest."""
    sources = []
    for path in [paths] if isinstance(paths, str) else paths or ():
        with reading(path):
            sources.append(_source(path, held_out))
        for file in (file for file in sources[-1].files if file.suffix in NOT_READ):
            raise UserError(
                f"{file.name}: {file.suffix} files are not read. "
                "Save the data as text, JSON, CSV, Parquet or Arrow."
            )
    return sources


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Each store and each format has errors of its own. All become a message."""
    try:
        yield
    except UserError:
        raise
    except UnicodeError as error:
        raise UserError(
            f"{name} is not {getattr(error, 'encoding', 'such')} text. Save it as UTF-8, or name "
            "its encoding: data.encoding=cp1252 suits most files from Windows."
        ) from None
    except Exception as error:
        reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
        raise UserError(f"Cannot read {name}: {reason.strip().splitlines()[0]}") from None


def _source(path: str, held_out: bool) -> Source:
    url = f"hf://datasets/{path}" if is_hub_id(path) else path
    check_bucket(url)
    options = getattr(place(url), "storage_options", {}) if url.startswith("s3://") else {}
    store, inner = url_to_fs(url, **options)
    prefix = url.partition("://")[0] + "://" if "://" in url and not _is_web(url) else ""
    try:
        facts = store.info(inner)
    except FileNotFoundError as error:
        if _is_web(path) or not glob.has_magic(inner):
            raise UserError(_missing(path, error.__cause__)) from None
        found = matching(store, inner)
        files = [DataFile(prefix + name, store, _followed(store, found[name])) for name in found]
        files = [replace(file, is_named=False) for file in files if file.facts["type"] == "file"]
        if not files:
            raise UserError(f"No file matches {path}.") from None
        return Source(path, sorted(files, key=lambda file: file.name))
    if facts["type"] == "directory":
        return _folder(path, store, inner, held_out)
    if (facts := _followed(store, facts))["type"] != "file":
        raise UserError(f"{path} is not a regular file. Save the data in one.")
    if (file := DataFile(path, store, facts)).suffix == ".zip":
        return _folder(path, ZipFileSystem(file.open()), "", held_out)
    return Source(path, [file])


def _folder(path: str, store: Any, inner: str, held_out: bool) -> Source:
    files = {}
    for name, facts in sorted(store.find(inner, detail=True).items()):
        if not NOT_DATA.fullmatch(within := name.removeprefix(inner).lstrip("/")):
            shown = f"{path.rstrip('/')}/{within}"
            files[within] = DataFile(shown, store, _followed(store, facts), is_named=False)
    taken = [name for name, file in files.items() if file.suffix in KINDS]
    if any(map(TRAINING.search, taken)):
        wanted = [
            n for n in taken if bool(HELD_OUT.search(n) and not TRAINING.search(n)) == held_out
        ]
        taken = wanted or taken
    if not taken:
        raise UserError(
            f"{path} has no file that ends in {', '.join(KINDS)}. "
            "For other text files give a glob, such as 'FOLDER/**/*.py'."
        )
    return Source(path, [files[name] for name in taken], sorted(files.keys() - set(taken)))


def _followed(store: Any, facts: dict[str, Any]) -> dict[str, Any]:
    """A listing describes a link, and not what it points to."""
    return store.info(facts["name"]) if facts.get("islink") else facts


def _is_web(path: str) -> bool:
    return path.startswith(("http://", "https://"))


def _missing(path: str, cause: BaseException | None) -> str:
    if is_hub_id(path):
        return (
            f"{path} is neither a file nor a data set that the Hugging Face Hub gives. "
            "Check the name; for a private or gated one, set HF_TOKEN."
        )
    if _is_web(path) and cause:
        return f"Cannot fetch {path}: {cause}"
    return f"{path} does not exist. Give a file, a folder, a glob, a URL or a Hub id."
