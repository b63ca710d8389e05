"""Tokenising the data once, into a folder of flat arrays that workers map into memory."""

import hashlib
import json
import shutil
import uuid
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np

from orchestrator.config.schema import DataConfig
from orchestrator.data import files, packing
from orchestrator.data.files import IGNORED, Document
from orchestrator.data.tokenizer import Tokenizer
from strategies import UserError

VERSION = 1
DOCUMENTS_AT_ONCE = 1000


def prepare(data: DataConfig, tokenizer: Tokenizer, vocabulary: int, root: Path) -> Path:
    """The folder for `Sequences`. Its name follows from all that decides what is in it."""
    recipe = [VERSION, files.digest(data), tokenizer.identity, vocabulary]
    recipe += [data.text_field, data.seq_len, data.pack]
    folder = root / hashlib.sha256(json.dumps(recipe).encode()).hexdigest()[:24]
    if folder.is_dir():
        return folder
    draft = root / f".{uuid.uuid4().hex}"
    try:
        draft.mkdir(parents=True)
        _write(data, tokenizer, vocabulary, draft)
        draft.rename(folder)
    except OSError as error:
        if not folder.is_dir():  # else another run with the same data was quicker
            raise UserError(
                f"Cannot write tokens to {root}: {error.strerror}. Set data.cache_dir."
            ) from None
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return folder


def _write(data: DataConfig, tokenizer: Tokenizer, vocabulary: int, folder: Path) -> None:
    assert data.seq_len != "auto"
    lengths, targets = [], 0
    with (folder / "tokens").open("wb") as file:
        for document, ids in _tokenised(files.documents(data), tokenizer):
            labels = document.labels or ids
            _check_range(document.origin, ids, labels, vocabulary)
            np.array([ids, labels], dtype="<i4").T.tofile(file)
            lengths.append(len(ids))
            targets += len(labels) - 1 - labels[1:].count(IGNORED)
    if not targets:
        raise UserError(
            f"Nothing in {data.path} can be learnt: a row needs a token after its first "
            f"whose label is not {IGNORED}."
        )
    spans = packing.cut(lengths, data.seq_len)
    sequences = packing.pack(spans, data.seq_len) if data.pack else [[span] for span in spans]
    np.save(folder / "spans.npy", np.array([span for spans in sequences for span in spans]))
    np.save(folder / "bounds.npy", np.cumsum([0, *map(len, sequences)]))


def _tokenised(
    documents: Iterator[Document], tokenizer: Tokenizer
) -> Iterator[tuple[Document, list[int]]]:
    while some := list(islice(documents, DOCUMENTS_AT_ONCE)):
        encoded = iter(tokenizer.encode([document.text for document in some if not document.ids]))
        yield from ((document, document.ids or next(encoded)) for document in some)


def _check_range(origin: str, ids: list[int], labels: list[int], vocabulary: int) -> None:
    used = set(ids) | (set(labels) - {IGNORED})
    if outside := [token for token in (min(used), max(used)) if not 0 <= token < vocabulary]:
        raise UserError(
            f"{origin} has the token id {outside[0]}, but the model's ids run from 0 to "
            f"{vocabulary - 1}. Use the tokenizer that belongs to the model."
        )
