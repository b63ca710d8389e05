"""These tests interrupt, kill and disturb the building of a token cache."""

import errno
import fcntl
import gzip
import multiprocessing
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from orchestrator import RunFailed, UserError, load_config
from orchestrator.commands.setup.cache_finder import CacheFinder
from orchestrator.data.encoder import Encoder
from orchestrator.data.files import formats
from orchestrator.data.sequences import PackedDataset
from orchestrator.data.tokens import builder, cache, partial
from orchestrator.data.tokens.cache_files import FILES
from tests.support.data import Reader, contents, jsonl, overwrite_middle, texts_of
from tests.support.fake_cluster import RecordingDisplay

TEXTS = [f"row {n} " + "and so on " * (n % 7) for n in range(200)]
ROWS = [{"text": text} for text in TEXTS]
CORPORA = {
    "one file": {"a.jsonl": ROWS},
    "many files": {f"{n:03}.jsonl": ROWS[n : n + 25] for n in range(0, 200, 25)},
    "compressed": {"a.jsonl.gz": gzip.compress(jsonl(ROWS).encode())},
    "one text": {"a.txt": "\n".join(TEXTS)},
}


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(formats, "BATCH_CHARACTERS", 600)
    monkeypatch.setattr(builder, "SAVE_SECONDS", 0)


class Pool:
    """This pool counts its batches, and calls `fault` before the batch with the number `at`."""

    def __init__(self, at=None, fault=None):
        self.batches, self._at, self._fault = 0, at, fault

    def __call__(self, encoder, batches):
        for batch in batches:
            if self.batches == self._at:
                self._fault()
            self.batches += 1
            yield encoder(batch)


def kill_self():
    os.kill(os.getpid(), signal.SIGKILL)


def kill_build(spec, at=6):
    process = multiprocessing.get_context("fork").Process(
        target=spec.build, args=(Pool(at, kill_self),)
    )
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    return spec.root / f"{spec.name()}.partial"


def names_in(folder):
    return {path.name for path in folder.iterdir()}


@pytest.mark.parametrize("corpus", CORPORA)
def test_a_killed_build_continues_where_it_was_and_gives_the_same_files(tmp_path, corpus):
    specs = []
    for read in (Reader(tmp_path / "whole"), Reader(tmp_path / "killed")):
        paths = tuple(read.save(content, name) for name, content in CORPORA[corpus].items())
        specs.append(read.cache_spec(paths, pack=True, seq_len=64, eval_fraction=0.1))
    expected = specs[0].build(whole := Pool())
    for _ in range(2):
        with (kill_build(specs[1], at=4) / "files/tokens").open("ab") as file:
            file.write(b"written after the last save")
    assert contents(specs[1].build(rest := Pool())) == contents(expected)
    assert rest.batches == whole.batches - 8 > 0
    assert names_in(specs[1].root) == {expected.name}


@pytest.mark.parametrize("name", ["progress", "files/tokens", "files/tokens.blocks", "files/ends"])
def test_a_damaged_partial_cache_is_not_continued(read, name):
    spec = read.cache_spec(read.save(ROWS, "a.jsonl"))
    overwrite_middle(kill_build(spec) / name, b"x")
    assert texts_of(PackedDataset(spec.build())) == TEXTS


def test_a_full_disk_keeps_the_progress(read):
    def no_space():
        raise OSError(errno.ENOSPC, "No space left on device")

    spec = read.cache_spec(read.save(ROWS, "a.jsonl"))
    with pytest.raises(UserError, match=r"Cannot write tokens to .*: No space left"):
        spec.build(Pool(6, no_space))
    assert texts_of(PackedDataset(spec.build(Pool(14, pytest.fail)))) == TEXTS


def test_every_file_is_synced_before_the_rename_and_the_folder_after_it(read, monkeypatch):
    monkeypatch.setattr(builder, "SAVE_SECONDS", float("inf"))
    synced = {}

    def record(descriptor):
        synced[Path(f"/proc/self/fd/{descriptor}").readlink()] = os.fstat(descriptor).st_size

    monkeypatch.setattr(os, "fsync", record)
    built = read.cache_spec(read.save(ROWS, "a.jsonl")).build()
    assert names_in(built) == set(FILES) and built.parent in synced
    for file in built.iterdir():
        assert synced[Path(f"{built}.partial/files/{file.name}")] == file.stat().st_size


@pytest.mark.parametrize("has_flock", [True, False])
def test_a_second_build_of_the_same_cache_waits_for_the_first(read, monkeypatch, has_flock):
    def no_flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    if not has_flock:
        monkeypatch.setattr(fcntl, "flock", no_flock)
        monkeypatch.setattr("orchestrator.common.lock.LEASE_RENEWAL_SECONDS", 0.1)
    monkeypatch.setattr(partial, "LOCK_POLL_SECONDS", 0.01)
    spec, waits, second = read.cache_spec(read.save(ROWS, "a.jsonl")), threading.Event(), []
    with ThreadPoolExecutor(1) as thread:

        def start_second():
            second.append(thread.submit(spec.build, Pool(0, pytest.fail), waiting=waits.set))
            assert waits.wait(30)

        assert spec.build(Pool(3, start_second)) == second[0].result()
    assert names_in(spec.root) == {spec.name()}


def test_only_our_own_abandoned_builds_are_removed(read):
    def interrupted(name, **keys):
        return kill_build(read.cache_spec(read.save(ROWS, name), **keys))

    recent, old = interrupted("b.jsonl", seq_len=100), interrupted("c.jsonl", seq_len=101)
    with_a_note, replaced = interrupted("d.jsonl", seq_len=102), interrupted("a.jsonl", seq_len=103)
    (with_a_note / "files/note.txt").write_text("mine")
    root = recent.parent
    of_a_release, lookalike = root / f".{'a' * 32}", root / f"{'b' * 24}.partial"
    for folder in (of_a_release, lookalike, root / ".hidden"):
        folder.mkdir()
        (folder / "ends").touch()
        os.utime(folder / "ends", (1, 1))
    for folder in (old, with_a_note, lookalike):
        os.utime(folder, (1, 1))
    built = read.cache_spec(read.save(ROWS, "a.jsonl")).build()
    assert not replaced.exists()
    assert names_in(root) == {built.name, recent.name, with_a_note.name, lookalike.name, ".hidden"}
    assert names_in(with_a_note / "files") == {"note.txt"} and names_in(lookalike) == {"ends"}


def test_a_file_that_changes_while_it_is_tokenised_is_refused(read):
    spec = read.cache_spec(read.save(ROWS, "a.jsonl"))
    with pytest.raises(UserError, match=r"a\.jsonl changed while it was being tokenised"):
        spec.build(Pool(3, lambda: read.save(ROWS * 2, "a.jsonl")))
    assert not list(spec.root.glob("*"))


def test_a_tokenising_process_that_is_killed_is_named_and_its_work_is_kept(read, monkeypatch):
    encode = Encoder.__call__

    def die_at_a_late_row(encoder, records):
        if any("row 150 " in str(record.value) for record in records):
            kill_self()
        return encode(encoder, records)

    monkeypatch.chdir(read.folder)
    monkeypatch.setattr(cache, "USE_PROCESSES_FROM_BYTES", 0)
    spec = read.cache_spec(read.save(ROWS, "a.jsonl"))
    finder = CacheFinder(load_config(), RecordingDisplay())
    others = set(multiprocessing.active_children())  # Other tests keep their ranks alive.
    with monkeypatch.context() as patch:
        patch.setattr(Encoder, "__call__", die_at_a_late_row)
        with pytest.raises(RunFailed, match=r"process was ended by signal 9.* out of memory"):
            finder.get(spec)
    assert set(multiprocessing.active_children()) <= others
    assert texts_of(PackedDataset(finder.get(spec))) == TEXTS
    assert "Continuing the tokenising" in finder.display.text
