"""Reading documents from users' files. A mistake is named by its file and line."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from orchestrator.config.schema import DataConfig
from strategies import UserError

IGNORED = -100
DOCUMENT_LIMIT = 64 * 2**20
JSON_LINES = {".jsonl", ".ndjson", ".json"}
NOT_PLAIN_TEXT = {".csv", ".tsv", ".parquet", ".arrow", ".gz", ".bz2", ".xz", ".zst", ".zip"}


@dataclass(frozen=True)
class Document:
    """Text, or token ids with or without labels."""

    origin: str
    text: str = ""
    ids: list[int] | None = None
    labels: list[int] | None = None


def paths_of(data: DataConfig) -> list[Path]:
    return list(map(Path, [data.path] if isinstance(data.path, str) else data.path or []))


def look_over(data: DataConfig) -> None:
    """Finds the usual mistakes in a moment, before anything slow is started."""
    for path in paths_of(data):
        if not list(islice(_read(path, data.text_field), 2000)):
            raise UserError(f"{path} is empty. Point data.path at a file with text in it.")


def documents(data: DataConfig) -> Iterator[Document]:
    if data.path is None:
        yield from _python_documentation()
    for path in paths_of(data):
        yield from _read(path, data.text_field)


def digest(data: DataConfig) -> str:
    """Changes whenever the documents do."""
    total = hashlib.sha256()
    if data.path is None:
        total.update("".join(document.text for document in _python_documentation()).encode())
    for path in paths_of(data):
        with path.open("rb") as file:
            total.update(b"rows" if path.suffix.lower() in JSON_LINES else b"text")
            total.update(hashlib.file_digest(file, "sha256").digest())
    return total.hexdigest()


def _python_documentation() -> Iterator[Document]:
    from pydoc_data.topics import topics

    return (Document(f"Python's help on {name}", text) for name, text in sorted(topics.items()))


def _read(path: Path, text_field: str) -> Iterator[Document]:
    if not path.is_file():
        problem = "is not a regular file" if path.exists() else "does not exist"
        raise UserError(
            f"{path} {problem}. data.path takes a text or JSONL file, or several: [a.txt,b.txt]."
        )
    if path.suffix.lower() in NOT_PLAIN_TEXT:
        raise UserError(f"{path}: {path.suffix} files are not read. Save it as text or as JSONL.")
    try:
        with path.open(encoding="utf-8-sig") as file:
            if path.suffix.lower() not in JSON_LINES:
                if (text := _within_limit(file.read(DOCUMENT_LIMIT + 1), str(path))).strip():
                    yield Document(str(path), text)
                return
            for number, line in enumerate(iter(lambda: file.readline(DOCUMENT_LIMIT + 1), ""), 1):
                origin = f"{path}, line {number}"
                if _within_limit(line, origin).strip():
                    document = _parse(line, origin, text_field)
                    if document.ids or document.text.strip():
                        yield document
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 ({error.reason}). Save it as UTF-8.") from None
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None


def _within_limit(text: str, origin: str) -> str:
    if len(text) > DOCUMENT_LIMIT:
        raise UserError(
            f"{origin}: a document may have {DOCUMENT_LIMIT:,} characters, and this one has more. "
            "Split it into several files or JSONL rows."
        )
    if "\0" in text:
        raise UserError(f"{origin} holds NUL bytes, so it is binary or UTF-16. Save it as UTF-8.")
    return text


def _parse(line: str, origin: str, text_field: str) -> Document:
    example = f'Each line must be one object, such as {{"{text_field}": "..."}}.'
    if line.lstrip().startswith("["):
        raise UserError(f"{origin} starts a JSON array. {example}")
    try:
        row = json.loads(line)
    except (ValueError, RecursionError) as error:
        reason = getattr(error, "msg", "too deep or too long")
        raise UserError(f"{origin} is not valid JSON ({reason}). {example}") from None
    if not isinstance(row, dict):
        raise UserError(f"{origin} holds a JSON {type(row).__name__}. {example}")

    if row.get("input_ids") is not None:
        ids = _token_ids(row, "input_ids", origin)
        labels = None if row.get("labels") is None else _token_ids(row, "labels", origin)
        if labels is not None and len(labels) != len(ids):
            raise UserError(
                f"{origin} has {len(ids)} input_ids and {len(labels)} labels. "
                f"Give one label for each token, unshifted, with {IGNORED} where there is no loss."
            )
        return Document(origin, ids=ids, labels=labels)

    if text_field not in row:
        raise UserError(
            f"{origin} has neither {text_field} nor input_ids. "
            f"It has: {', '.join(row) or 'nothing'}. "
            "Set data.text_field to a field that holds plain text."
        )
    text = "" if row[text_field] is None else row[text_field]
    if not isinstance(text, str):
        raise UserError(f"{origin}: {text_field} must be a string, not {type(text).__name__}.")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise UserError(f"{origin} has half of a \\u surrogate pair. Mend or drop it.") from None
    return Document(origin, text)


def _token_ids(row: dict[str, Any], name: str, origin: str) -> list[int]:
    ids = row[name]
    if not isinstance(ids, list) or not set(map(type, ids)) <= {int}:
        raise UserError(f"{origin}: {name} must be a list of whole numbers.")
    return ids
