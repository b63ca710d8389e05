"""Tokenising the data once, into a folder of flat arrays that workers map into memory."""

import hashlib
import json
import shutil
import sys
import uuid
from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from orchestrator.config.schema import DataConfig
from orchestrator.data import corpus, formats, index
from orchestrator.data.encoder import Encoder
from orchestrator.data.locate import Source, locate
from orchestrator.data.pool import Pool, in_this_process, on_all_cores
from orchestrator.data.rows import Record
from orchestrator.data.tokenizer import Tokenizer
from strategies import UserError

VERSION = 2
PACKED_AT_ONCE = {1: sys.maxsize, 2: 2**16}
TOKENISED_AT_ONCE = {1: 64 * 2**20, 2: formats.BATCH_CHARACTERS}
"""Spans, and characters of a text file. A run keeps its version. The first read no masks."""
ABOUT = "about.json"
WORTH_PROCESSES = 2 * 2**20
"""Bytes of files."""


@dataclass(frozen=True)
class Recipe:
    """All that decides what is in a cache."""

    data: DataConfig
    tokenizer: Tokenizer
    vocabulary: int
    root: Path
    all_held_out: bool = False
    """It is of `data.eval_path`."""

    @cached_property
    def sources(self) -> list[Source]:
        path = self.data.eval_path if self.all_held_out else self.data.path
        return locate(path, held_out=self.all_held_out)

    @property
    def size(self) -> int:
        return sum(file.size for file in corpus.files_of(self.sources))

    @cached_property
    def _digest(self) -> str:
        return corpus.digest(self.sources, self.root)

    def name(self, version: int = VERSION) -> str:
        data = self.data
        parts: list[Any] = [version, self._digest, self.tokenizer.identity, self.vocabulary]
        parts += [data.text_field, data.seq_len, data.pack]
        if version > 1:
            parts += [data.encoding, self.all_held_out or data.eval_fraction]
            parts += [self.tokenizer.own_template, self.tokenizer.stops, self._groups]
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:24]

    @property
    def _groups(self) -> list[int]:
        """How many files each has. The paths of a mixture are packed apart."""
        counts = [len(source.files) for source in self.sources] or [1]
        return counts if self.data.weights and not self.all_held_out else [sum(counts)]

    def build(
        self,
        version: int = VERSION,
        pool: Pool | None = None,
        progress: Callable[[int], None] = lambda _: None,
    ) -> Path:
        """The folder for `Sequences`. `progress` is told how many bytes of the files are done."""
        folder, draft = self.root / self.name(version), self.root / f".{uuid.uuid4().hex}"
        if folder.is_dir():
            return folder
        pool = pool or (on_all_cores if self.size > WORTH_PROCESSES else in_this_process)
        try:
            draft.mkdir(parents=True)
            self._write(draft, version, pool, progress)
            draft.rename(folder)
        except OSError as error:
            if not folder.is_dir():  # else another run with the same data was quicker
                raise UserError(
                    f"Cannot write tokens to {self.root}: {error.strerror}. Set data.cache_dir."
                ) from None
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        return folder

    def _write(
        self, draft: Path, version: int, pool: Pool, progress: Callable[[int], None]
    ) -> None:
        data, seq_len = self.data, int(self.data.seq_len)
        encoder = Encoder(self.tokenizer, self.vocabulary, seq_len, data.text_field, version > 1)
        places: deque[tuple[int, int]] = deque()
        documents = [0] * sum(self._groups)
        counts: Counter[str] = Counter()
        sample, dialogues = None, set()
        with (draft / "tokens").open("wb") as tokens, (draft / "ends").open("wb") as ends:
            for encoded in pool(encoder, self._batches(version, places)):
                ends.write((encoded.ends + counts["tokens"]).tobytes())
                tokens.write(encoded.tokens.tobytes())
                counts += encoded.counts + Counter(tokens=len(encoded.tokens))
                sample = sample or encoded.sample
                number, done = places.popleft()
                documents[number] += len(encoded.ends)
                dialogues |= {number} if encoded.sample else set()
                progress(done)
        self._refuse_if_nothing_is_taught(counts)

        every_end = np.memmap(draft / "ends", "<i8", mode="r")
        fraction = 1 if self.all_held_out else data.eval_fraction or 0
        window = PACKED_AT_ONCE[version] if data.pack else None
        splits = index.split(every_end, documents, fraction, dialogues)
        groups = index.write(draft, every_end, splits, self._groups, seq_len, window)
        (draft / "ends").unlink()
        about = {"version": version, "counts": counts, "sample": sample, "groups": groups}
        (draft / ABOUT).write_text(json.dumps(about))

    def _batches(self, version: int, places: deque[tuple[int, int]]) -> Iterator[list[Record]]:
        """Adds the number of each batch's file, and the bytes up to its end, to `places`."""
        if not self.sources:
            places.append((0, 0))
            yield corpus.python_documentation()
        done = 0
        for number, file in enumerate(corpus.files_of(self.sources)):
            for batch in formats.batches(file, self.data, TOKENISED_AT_ONCE[version]):
                places.append((number, done + batch.bytes_read))
                yield batch.records
            done += file.size

    def _refuse_if_nothing_is_taught(self, counts: Counter[str]) -> None:
        if counts["targets"]:
            return
        paths = ", ".join(source.path for source in self.sources)
        remedy = "A row needs an answer, or a token after its first whose label is not -100."
        if counts["cut"]:
            remedy = f"Its answers begin past data.seq_len={self.data.seq_len}. Raise that."
        raise UserError(f"Nothing in {paths} can be learnt. {remedy}")


def about(folder: Path) -> dict[str, Any]:
    """The counts, a sample, and each group's sequences. The first version wrote none."""
    found = json.loads((folder / ABOUT).read_bytes()) if (folder / ABOUT).exists() else {}
    return found | {"counts": Counter(found.get("counts"))}
