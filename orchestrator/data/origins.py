"""This module finds the files and the documents that the rows of a step came from."""

from bisect import bisect_right
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from orchestrator.common.secrets import without_secrets
from orchestrator.common.storage import without_job_prefix
from orchestrator.config.schema import Config
from orchestrator.data.files.locate import locate
from orchestrator.data.sequences import PackedDataset
from orchestrator.data.tokens.cache_files import DOCUMENT_ENDS, CacheFiles
from strategies import UserError

BUILT_IN = "Python's documentation"


class Origin(NamedTuple):
    """This locates one span of a row. A cache from an earlier release knows only the data path."""

    file: str
    document: int | None = None  # This counts from 1 among the file's documents that were kept.
    tokens: tuple[int, int] | None = None  # The span starts and stops here in that document.


class RowOrigins:
    """This class reads the token cache `cache`, which has the given version of the data rules."""

    def __init__(self, cache: Path, config: Config, version: int) -> None:
        self._config, self._version, self._files = config, version, CacheFiles(cache)
        self._dataset = PackedDataset(cache, config.data.weights)
        path = config.data.path
        self._paths: Sequence[str] = [path] if isinstance(path, str) else path or [BUILT_IN]

    def of_step(self, step: int) -> list[Origin]:
        """Returns the origins of a step's rows, in the order of the data."""
        train, metadata = self._config.train, self._files.metadata
        spans = sorted(self._dataset.spans_of_step(step, train.global_batch, train.seed))
        if DOCUMENT_ENDS in self._files.arrays:
            return [self._origin(start, length) for start, length in dict.fromkeys(spans)]
        paths = self._paths
        if "sources" in metadata:
            ends = [*accumulate(one["counts"].get("tokens", 0) for one in metadata["sources"])]
            paths = [paths[n] for n in sorted({bisect_right(ends, start) for start, _ in spans})]
        return [Origin(_shown(path)) for path in paths]

    def _origin(self, start: int, length: int) -> Origin:
        ends = self._files.arrays[DOCUMENT_ENDS]

        def end_of(document: int) -> int:
            return int(ends.read([(document, 1)])[0])

        document = bisect_right(range(len(ends)), start, key=end_of)
        offset = start - end_of(document - 1) if document else start
        file = bisect_right(self._first_documents, document) - 1
        name, is_file = self._file_names[file]
        if not is_file:
            return Origin(name)
        return Origin(name, document - self._first_documents[file] + 1, (offset, offset + length))

    @cached_property
    def _documents_per_file(self) -> list[list[int]]:
        """Returns a list for each data path, with the number of documents in each of its files."""
        return self._files.metadata["documents"]["per_file"]

    @cached_property
    def _first_documents(self) -> list[int]:
        return [0, *accumulate(count for counts in self._documents_per_file for count in counts)]

    @cached_property
    def _file_names(self) -> list[tuple[str, bool]]:
        """Lists the files again. The cache has no names, as runs with other paths may share it.

        If a path no longer has the same number of files, each of them gets the path and False.
        """
        names, data = list[tuple[str, bool]](), self._config.data
        for path, counts in zip(self._paths, self._documents_per_file, strict=True):
            found = [] if data.path else [BUILT_IN]
            if data.path:
                with suppress(UserError):
                    found = [file.name for file in locate(path, version=self._version)[0].files]
            found = found[: len(counts)] if data.max_rows else found
            is_same = len(found) == len(counts)
            names += [
                (_shown(name), is_same) for name in (found if is_same else [path] * len(counts))
            ]
        return names


def _shown(path: str) -> str:
    return without_secrets(without_job_prefix(path))
