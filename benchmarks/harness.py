"""The benchmarks share this code: a training spec on random tokens, and a Markdown table."""

import os
import random
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import torch
import transformers

from orchestrator.protocol.spec import TrainSpec
from tests.support.runs import Run

LARGE = {
    "vocab_size": 259,
    "hidden_size": 384,
    "intermediate_size": 1024,
    "num_hidden_layers": 6,
    "num_attention_heads": 6,
}


@contextmanager
def llama_spec(
    fields: dict[str, Any], rows: int, seq_len: int, **settings: Any
) -> Iterator[TrainSpec]:
    """Yields the spec of a Llama with random weights. Every step takes `rows` full sequences."""
    config = transformers.LlamaConfig(**fields)
    tokens = [{"input_ids": random.choices(range(259), k=seq_len)} for _ in range(rows)]
    values = {"train.global_batch": rows, "data.seq_len": seq_len, "train.steps": 1000}
    values |= {key.replace("__", "."): value for key, value in settings.items()}
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(Path(folder, "config"))
        yield Run.create(Path(folder, "run"), Path(folder, "config"), tokens, values).spec


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    gpus = torch.cuda.device_count()
    machine = f"{gpus} × {torch.cuda.get_device_name()}" if gpus else "no GPU"
    print(f"\n{title}")
    print(f"({os.cpu_count()} cores, {machine}, torch {torch.__version__})\n")
    for row in chain([header, ["---"] * len(header)], rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
