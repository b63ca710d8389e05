"""Users' files, and the tokens that they give."""

import json

from orchestrator.config.schema import DataConfig
from orchestrator.data import corpus
from orchestrator.data.cache import Recipe
from orchestrator.data.sequences import Sequences
from orchestrator.data.tokenizer import ByteTokenizer


def jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


class Reader:
    def __init__(self, folder):
        self.folder = folder

    def save(self, content, name):
        (path := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        content = jsonl(content) if isinstance(content, list) else content
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return str(path)

    def recipe(self, path, tokenizer=None, vocabulary=259, **keys):
        data = DataConfig(path=path, **{"seq_len": 512, "pack": False} | keys)
        corpus.look_over(data)
        return Recipe(data, tokenizer or ByteTokenizer(), vocabulary, self.folder / ".cache")

    def at(self, path, **keys):
        self.cache = self.recipe(path, **keys).build()
        return Sequences(self.cache, keys.get("weights"))

    def __call__(self, content, name="rows.jsonl", **keys):
        return self.at(self.save(content, name), **keys)


def ids_of(sequences):
    return [row.ids.tolist() for (row,) in sequences.in_order(1)]


def texts_of(sequences):
    """Of a model that reads bytes."""
    return [bytes(n for n in ids if n < 256).decode() for ids in ids_of(sequences)]
