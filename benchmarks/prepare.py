"""Tokenising a corpus and one ten times as large: `python -m benchmarks.prepare`.

Ours is the whole `prepare` command. The peer is the bare tokenizer on all cores, in its fastest
mode, with the small corpus in memory and nothing kept. It runs before, between and after.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from pydoc_data.topics import topics
from statistics import median

import psutil
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from benchmarks.harness import print_table
from tests.support.drivers import lines_of

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH = 1000


def write_corpus(path: Path, megabytes: int) -> Path:
    """Documents of some thousand characters: random paragraphs of Python's documentation."""
    draw, paragraphs = random.Random(0), "\n\n".join(topics.values()).split("\n\n")
    with path.open("w") as file:
        while file.tell() < megabytes * 10**6:
            text = "\n\n".join(draw.choices(paragraphs, k=draw.randint(1, 40)))
            print(json.dumps({"text": text}), file=file)
    return path


def bare(tokenizer: Tokenizer, corpus: Path) -> float:
    texts, started = [row["text"] for row in lines_of(corpus)], time.perf_counter()
    for first in range(0, len(texts), BATCH):
        tokenizer.encode_batch_fast(texts[first : first + BATCH])
    return time.perf_counter() - started


def ours(corpus: Path) -> tuple[float, float]:
    """Seconds, and the most MiB of all its processes, with shared pages counted once."""
    keys = [f"model.path={MODEL}", f"data.path={corpus}", f"data.cache_dir={corpus.parent}/tokens"]
    words = [sys.executable, "-m", "orchestrator", "prepare", *keys, "data.seq_len=2048"]
    started, peak = time.perf_counter(), 0
    process = psutil.Popen(words, stdout=subprocess.DEVNULL)
    while process.poll() is None:
        with suppress(psutil.Error):
            family = process, *process.children(recursive=True)
            peak = max(peak, sum(member.memory_full_info().pss for member in family))
        time.sleep(0.5)
    assert process.returncode == 0
    return time.perf_counter() - started, peak / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=100, help="of the small corpus")
    small = parser.parse_args().megabytes
    tokenizer = AutoTokenizer.from_pretrained(MODEL).backend_tokenizer
    with tempfile.TemporaryDirectory() as folder:
        corpora = {mb: write_corpus(Path(folder, f"{mb}.jsonl"), mb) for mb in (small, 10 * small)}
        peer, found = [bare(tokenizer, corpora[small])], {}
        for mb, corpus in corpora.items():
            found[mb] = ours(corpus)
            peer.append(bare(tokenizer, corpora[small]))
    speed, (seconds, mib) = small / median(peer), found[small]
    rows = [
        [
            f"{mb:,}",
            f"{s:.0f} ({s / seconds:.1f})",
            f"{m:,.0f} ({m / mib:.2f})",
            f"{mb / s / speed:.2f}",
        ]
        for mb, (s, m) in found.items()
    ]
    header = ["MB", "Seconds (ratio)", "MiB (ratio)", "Of the bare tokenizer's speed"]
    rates = ", ".join(f"{small / s:.1f}" for s in peer)
    print_table(f"The bare tokenizer reads {rates} MB a second", header, rows)


if __name__ == "__main__":
    main()
