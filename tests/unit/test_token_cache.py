"""These tests cover the token cache, packing, and which rows make up a step."""

import os
import random
import tracemalloc
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.data.files import corpus, formats
from orchestrator.data.files.locate import DataFile
from orchestrator.data.sequences import PackedDataset, shuffled
from orchestrator.data.tokens import builder, cache, index, packing, pool
from strategies import UserError
from tests.support.data import ids_of, texts_of


def test_a_text_file_is_one_document_that_continues_in_the_next_sequence(read):
    sequences = read("\ufeffab\r\né", "text.txt", seq_len=4)
    assert ids_of(sequences) == [[256, 97, 98, 10], [195, 169, 257]]
    assert sequences[1].labels.tolist() == [169, 257, -100]


def test_packed_rows_restart_their_positions_and_no_target_crosses_a_document_boundary(read):
    rows = '{"input_ids": [1, 2, 3], "labels": [1, -100, 9]}\n{"input_ids": [4, 5]}'
    (row,) = read(rows, pack=True).batch(1, 1, 0)
    assert row.ids.tolist() == [1, 2, 3, 4, 5]
    assert row.positions.tolist() == [0, 1, 2, 0, 1]
    assert row.labels.tolist() == [-100, 9, -100, 5, -100]


def test_each_epoch_has_every_row_once_and_a_step_may_span_two(read):
    sequences = read("".join(f'{{"input_ids": [{n}, 0]}}\n' for n in range(11)))

    def firsts(steps, size=4, seed=0):
        return [int(row.ids[0]) for step in steps for row in sequences.batch(step, size, seed)]

    stream = firsts(range(1, 7))
    assert sorted(stream[:11]) == sorted(stream[11:22]) == list(range(11))
    assert stream[:11] != stream[11:22]
    assert firsts([5]) == stream[16:20]
    assert firsts([1, 2, 3], seed=1) != stream[:12]
    assert sorted(firsts([10**15], size=11)) == list(range(11))  # Earlier steps are not replayed.


def test_the_order_of_rows_is_part_of_the_format():
    assert [shuffled(place, 11, "0 0") for place in range(11)] == [6, 5, 3, 2, 10, 7, 8, 9, 4, 0, 1]


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 70), min_size=1), st.integers(2, 32))
def test_packing_keeps_every_token_and_every_document_that_fits(lengths, seq_len):
    sequences = packing.pack(packing.cut(lengths, seq_len), seq_len)
    spans = sorted(span for sequence in sequences for span in sequence)
    assert all(sum(span.length for span in sequence) <= seq_len for sequence in sequences)
    assert [t for start, n in spans for t in range(start, start + n)] == list(range(sum(lengths)))
    assert not Counter(n for n in lengths if n <= seq_len) - Counter(span.length for span in spans)


def test_packing_wastes_little():
    """The lengths resemble chat data: mostly a few hundred tokens, with a truncated long tail."""
    draw = random.Random(0).lognormvariate
    lengths = [min(int(draw(5.6, 0.9)) + 12, 1024) for _ in range(3000)]
    assert len(packing.pack(packing.cut(lengths, 1024), 1024)) * 1024 < 1.02 * sum(lengths)


def test_the_same_bytes_as_text_and_as_rows_are_cached_separately(read):
    assert ids_of(read('{"text": "a"}', "a.jsonl")) != ids_of(read('{"text": "a"}', "a.txt"))


def test_all_cores_give_the_same_tokens_and_name_a_bad_row(read, monkeypatch):
    monkeypatch.setattr(formats, "BATCH_CHARACTERS", 100)
    monkeypatch.setattr(builder, "SAVE_SECONDS", 0)
    rows = [{"text": f"row {n}"} for n in range(200)]
    done = []
    cache_spec = read.cache_spec(read.save(rows, "a.jsonl"))
    built = cache_spec.build(pool=pool.on_all_cores, progress=done.append)
    assert texts_of(PackedDataset(built)) == [row["text"] for row in rows]
    assert len(done) > 20 and done == sorted(done) and done[-1] == cache_spec.size
    with pytest.raises(UserError, match="line 201"):
        read.cache_spec(read.save([*rows, {"text": {}}], "b.jsonl")).build(pool=pool.on_all_cores)
    assert [path.name for path in cache_spec.root.iterdir()] == [built.name]


def test_memory_does_not_grow_with_the_corpus(read, monkeypatch):
    monkeypatch.setattr(formats, "BATCH_CHARACTERS", 4000)
    monkeypatch.setattr(index, "CHUNK_SIZE", 100)
    monkeypatch.setitem(builder.PACKING_WINDOW, cache.VERSION, 100)

    def peak(count):
        path = read.save([{"text": "word " * (1 + n % 9)} for n in range(count)], f"{count}.jsonl")
        (cache_spec := read.cache_spec(path, pack=True, seq_len=64)).name()
        tracemalloc.start()
        tokens = PackedDataset(cache_spec.build()).tokens
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert tokens == sum(7 + 5 * (n % 9) for n in range(count))
        return peak

    assert peak(8000) < 1.3 * peak(1000)


def test_a_large_file_is_read_for_its_digest_again_only_when_it_changes(read, monkeypatch):
    monkeypatch.setattr(corpus, "CACHE_DIGEST_FROM_BYTES", 1)
    path = read.save("one", "a.txt")
    name, again = read.cache_spec(path).name(), read.cache_spec(path)
    with monkeypatch.context() as patch:
        patch.setattr(DataFile, "open", None)
        assert again.name() == name
    os.utime(read.save("two", "a.txt"), (1, 1))
    assert read.cache_spec(path).name() != name


def test_a_mixture_gives_each_path_its_share_and_separate_epochs(read):
    sizes = {"a": 5, "b": 40, "c": 3}
    paths = tuple(
        read.save([{"text": f"{name}{n}"} for n in range(size)], f"{name}.jsonl")
        for name, size in sizes.items()
    )
    sequences = read.at(paths, weights=(0.5, 0.3, 0.2))
    for step in (1, 7, 10**15):
        assert Counter(chr(row.ids[1]) for row in sequences.batch(step, 10, 0)) == dict(
            zip("abc", (5, 3, 2), strict=True)
        )
    drawn = Counter(bytes(row.ids[1:-1].tolist()) for row in sequences.batch(1, 1200, 0))
    assert {(name[:1], n) for name, n in drawn.items()} == {(b"a", 120), (b"b", 9), (b"c", 80)}
    packed = read.at(paths, weights=(1, 1, 1), pack=True)
    assert sorted("".join(set(text) & set("abc")) for text in texts_of(packed)) == list("abc")


def test_the_end_of_each_file_is_held_out(read):
    rows = read.save([{"text": letter} for letter in "abcdefghij"], "a.jsonl")
    trained = read.at((rows, read.save("0123456789ABCDEFGH", "b.txt")), eval_fraction=0.2)
    assert texts_of(trained) == [*"abcdefgh", "0123456789ABCDE"]
    assert texts_of(PackedDataset(read.cache, for_eval=True)) == ["i", "j", "FGH"]


def _masked(draw):
    ids = [draw.randrange(256_000) for _ in range(8)]
    return {"input_ids": ids, "labels": [-100] * 4 + ids[4:]}


def _shifted(draw):
    ids = [draw.randrange(256_000) for _ in range(41)]
    return {"input_ids": ids[:-1], "labels": ids[1:]}


def _unrelated(draw):
    return {name: [draw.randrange(32_000) for _ in range(40)] for name in ("input_ids", "labels")}


@pytest.mark.parametrize("pack", [False, True])
@pytest.mark.parametrize("make_row", [_masked, _shifted, _unrelated])
def test_all_files_together_take_at_most_4_2_bytes_a_token(read, make_row, pack):
    """Random ids are the worst case, as they do not compress."""
    draw = random.Random(0)
    rows = [make_row(draw) for _ in range(1500)]
    sequences = read(rows, vocab_size=256_000, pack=pack)
    assert sum(file.stat().st_size for file in read.cache.iterdir()) <= 4.2 * sequences.tokens
    stored = [row for (row,) in sequences.in_order(1)]
    found = [pair for row in stored for pair in zip(row.ids, row.labels, strict=True)]
    wanted = [zip(row["input_ids"], [*row["labels"][1:], -100], strict=True) for row in rows]
    assert sorted(found) == sorted(pair for row in wanted for pair in row)


def test_each_source_has_its_counts_and_a_marked_sample(read):
    texts = read.save([{"text": "one"}, {"text": "two"}], "a.jsonl")
    masked = read.save([{"input_ids": [*b"abcd"], "labels": [-100, -100, *b"cd"]}], "b.jsonl")
    read.at((texts, masked))
    first, second = cache.read_metadata(read.cache)["sources"]
    assert first == {"counts": {"rows": 2, "targets": 8, "tokens": 10}, "sample": [["one", True]]}
    assert second["counts"] == {"rows": 1, "targets": 2, "tokens": 4}
    assert second["sample"] == [["ab", False], ["cd", True]]
