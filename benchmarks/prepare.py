"""Times tokenising a corpus and one ten times as large: `python -m benchmarks.prepare`.

Our time is that of the whole `prepare` command. The peer is the bare tokenizer on all cores, in its
fastest mode, with the small corpus in memory and no output. It is timed before, between and after.

With `--killed`, it kills `prepare` half way, times the next one, and times the cache's checks.
"""

import argparse
import filecmp
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from itertools import cycle, islice
from pathlib import Path
from pydoc_data.topics import topics
from statistics import median
from timeit import timeit

import psutil
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from benchmarks.harness import print_table
from orchestrator import load_config
from orchestrator.commands.setup.cache_finder import CacheFinder
from orchestrator.data.sequences import PackedDataset
from orchestrator.data.tokens.blocks import BLOCK_BYTES, ENTRY
from orchestrator.data.tokens.cache_files import (
    FILES,
    ITEMS,
    METADATA_FILE,
    CacheFiles,
    read_json,
    to_json,
)
from orchestrator.record.display import Display
from tests.support.drivers import lines_of

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH, LARGE_BYTES = 1000, 100 * 10**9


def write_corpus(path: Path, megabytes: float) -> Path:
    """Writes documents of a few thousand characters, from paragraphs of Python's documentation."""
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


def start(corpus: Path, cache_dir: Path) -> psutil.Popen:
    keys = [f"model.path={MODEL}", f"data.path={corpus}", f"data.cache_dir={cache_dir}"]
    words = [sys.executable, "-m", "orchestrator", "prepare", *keys, "data.seq_len=2048"]
    return psutil.Popen(words, stdout=subprocess.DEVNULL)


def ours(corpus: Path, cache_dir: Path) -> tuple[float, float]:
    """Returns the seconds and the peak MiB of all processes, with shared pages counted once."""
    started, peak, process = time.perf_counter(), 0, start(corpus, cache_dir)
    while process.poll() is None:
        with suppress(psutil.Error):
            family = process, *process.children(recursive=True)
            peak = max(peak, sum(member.memory_full_info().pss for member in family))
        time.sleep(0.5)
    assert process.returncode == 0
    return time.perf_counter() - started, peak / 2**20


def long_rows(sizes: list[int]) -> None:
    """Prints the memory for a file of one row, as text and as the answer of a conversation."""
    prose, rows = "\n\n".join(topics.values()), []
    for megabytes in sizes:
        text, peaks = "".join(islice(cycle(prose), megabytes * 10**6)), []
        for row in ({"text": text}, {"prompt": "Explain Python.", "completion": text}):
            with tempfile.TemporaryDirectory() as folder:
                (corpus := Path(folder, "row.jsonl")).write_text(json.dumps(row))
                peaks.append(f"{ours(corpus, Path(folder))[1]:,.0f}")
        rows.append([str(megabytes), *peaks])
    print_table("One long row", ["MB", "MiB, as text", "MiB, as a conversation"], rows)


def killed(corpus: Path) -> list[str]:
    """Times a whole `prepare`, and the rest of one that got SIGKILL after half that time."""
    whole_dir, killed_dir = (Path(f"{corpus}-{name}") for name in ("whole", "killed"))
    whole, _ = ours(corpus, whole_dir)
    process = start(corpus, killed_dir)
    time.sleep(whole / 2)
    process.kill()
    process.wait()
    rest, _ = ours(corpus, killed_dir)
    (cache,), (other,) = (list(root.glob("?" * 24)) for root in (whole_dir, killed_dir))
    assert filecmp.cmpfiles(cache, other, FILES, shallow=False)[0] == list(FILES)
    sequences, size = PackedDataset(cache), sum(file.stat().st_size for file in cache.iterdir())
    checking = timeit(CacheFiles(cache).verify, number=1)
    reading = timeit(lambda: sequences.batch(1, BATCH, 0), number=1) / BATCH
    figures = [size / sequences.tokens, 1000 * reading, checking, start_up_check(cache)]
    return [f"{whole:.0f}", f"{rest:.0f} ({rest / whole:.0%})", *(f"{n:.2f}" for n in figures)]


def start_up_check(cache: Path) -> float:
    """Extends the cache to 100 GB with a hole that no row reads, and times a run's first check."""
    metadata = read_json(cache / METADATA_FILE)
    array = metadata["arrays"]["tokens"]
    blocks = LARGE_BYTES * (cache / "tokens.blocks").stat().st_size // ENTRY.size // array["bytes"]
    length = blocks * BLOCK_BYTES // ITEMS["tokens"].itemsize
    metadata["tokens"], array["length"], array["bytes"] = length, length, LARGE_BYTES
    (cache / METADATA_FILE).write_bytes(to_json(metadata))
    os.truncate(cache / "tokens", LARGE_BYTES)
    os.truncate(cache / "tokens.blocks", blocks * ENTRY.size)
    finder = CacheFinder(load_config(), Display(quiet=True))
    return timeit(lambda: finder.check(cache, for_eval=False), number=1)


def time_killed(megabytes: int, file_counts: list[int]) -> None:
    rows = []
    for count in file_counts:
        with tempfile.TemporaryDirectory() as folder:
            (shards := Path(folder, "shards")).mkdir()
            for number in range(count):
                write_corpus(shards / f"{number}.jsonl", megabytes / count)
            rows.append([str(count), *killed(shards)])
    header = ["Files", "Seconds", "After the kill", "Bytes a token", "Reading a row, ms"]
    header += ["Verifying all, s", "Start-up check of 100 GB, s"]
    print_table(f"{megabytes:,} MB, killed half way, gave the same files", header, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=100, help="of the small corpus")
    parser.add_argument("--row", type=int, nargs="+", help="measure one row of so many MB instead")
    parser.add_argument("--files", nargs="+", type=int, default=[1, 50], help="with --killed")
    parser.add_argument("--killed", action="store_true", help="time a prepare that was killed")
    arguments = parser.parse_args()
    if arguments.row:
        long_rows(arguments.row)
        return
    small = arguments.megabytes
    if arguments.killed:
        time_killed(small, arguments.files)
        return
    tokenizer = AutoTokenizer.from_pretrained(MODEL).backend_tokenizer
    with tempfile.TemporaryDirectory() as folder:
        corpora = {mb: write_corpus(Path(folder, f"{mb}.jsonl"), mb) for mb in (small, 10 * small)}
        peer, found = [bare(tokenizer, corpora[small])], {}
        for mb, corpus in corpora.items():
            found[mb] = ours(corpus, Path(folder, "tokens"))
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
