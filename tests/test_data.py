"""The token cache, packing, and which rows make a step."""

import json
import os
import random
import tracemalloc
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator import export, load_config, prepare
from orchestrator.config.values import changed
from orchestrator.control.prepare import prepare as prepare_job
from orchestrator.data import cache, corpus, formats, index, packing, pool
from orchestrator.data.locate import DataFile
from orchestrator.data.sequences import Sequences, shuffled
from orchestrator.data.tokenizer import ByteTokenizer, load_tokenizer
from orchestrator.engine.model import find_model
from orchestrator.record.folder import RunFolder
from strategies import UserError
from tests.support.data import ids_of, texts_of


def test_a_text_file_is_one_document_that_goes_on_in_the_next_sequence(read):
    sequences = read("\ufeffab\r\né", "text.txt", seq_len=4)
    assert ids_of(sequences) == [[256, 97, 98, 10], [195, 169, 257]]
    assert sequences[1].labels.tolist() == [169, 257, -100]


def test_packed_rows_restart_their_positions_and_no_target_crosses_a_border(read):
    rows = '{"input_ids": [1, 2, 3], "labels": [1, -100, 9]}\n{"input_ids": [4, 5]}'
    (row,) = read(rows, pack=True).batch(1, 1, 0)
    assert row.ids.tolist() == [1, 2, 3, 4, 5]
    assert row.positions.tolist() == [0, 1, 2, 0, 1]
    assert row.labels.tolist() == [-100, 9, -100, 5, -100]


def test_a_tokenizer_saved_with_truncation_and_padding_does_neither(read, tmp_path):
    library = ByteTokenizer().library
    library("a", truncation=True, padding="max_length", max_length=4)
    library.save_pretrained(tmp_path / "model")
    assert json.loads((tmp_path / "model/tokenizer.json").read_bytes())["truncation"]
    texts = ["the first", "a", "and </s> the last"]
    found = read([{"text": text} for text in texts], tokenizer=load_tokenizer(tmp_path / "model"))
    assert ids_of(found) == [[256, *text.encode(), 257] for text in texts]


def test_a_models_tokenizer_opens_and_ends_each_document(read, tmp_path):
    ByteTokenizer().save(tmp_path / "model")
    tokenizer = load_tokenizer(tmp_path / "model")
    assert not isinstance(tokenizer, ByteTokenizer)
    rows = '{"text": "hi"}\n{"input_ids": [5, 6]}\n{"text": "é"}'
    assert ids_of(read(rows, tokenizer=tokenizer)) == [
        [256, 104, 105, 257],
        [5, 6],
        [256, 195, 169, 257],
    ]


def test_each_epoch_has_every_row_once_and_a_step_may_span_two(read):
    sequences = read("".join(f'{{"input_ids": [{n}, 0]}}\n' for n in range(11)))

    def firsts(steps, size=4, seed=0):
        return [int(row.ids[0]) for step in steps for row in sequences.batch(step, size, seed)]

    stream = firsts(range(1, 7))
    assert sorted(stream[:11]) == sorted(stream[11:22]) == list(range(11))
    assert stream[:11] != stream[11:22]
    assert firsts([5]) == stream[16:20]
    assert firsts([1, 2, 3], seed=1) != stream[:12]
    assert sorted(firsts([10**15], size=11)) == list(range(11))  # a seek, not a replay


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
    """Lengths as in chat data: most are a few hundred tokens, with a long tail that is cut."""
    draw = random.Random(0).lognormvariate
    lengths = [min(int(draw(5.6, 0.9)) + 12, 1024) for _ in range(3000)]
    assert len(packing.pack(packing.cut(lengths, 1024), 1024)) * 1024 < 1.02 * sum(lengths)


def test_epochs_round_up_to_whole_steps(run):
    length = {"train.steps": None, "train.epochs": 2, "train.global_batch": 4}
    assert prepare_job(changed(run.job.config, length), run.model, RunFolder(run.folder)).steps == 6


def test_a_file_that_changed_under_a_run_is_noticed(run):
    folder = RunFolder(run.folder)
    folder.begin(prepare_job(run.job.config, run.model, folder).config)
    with (run.folder / "rows.jsonl").open("a") as file:
        file.write('{"input_ids": [1, 2]}')
    with pytest.raises(UserError, match="has changed since the run"):
        prepare_job(run.job.config, run.model, RunFolder(run.folder))


def test_the_same_bytes_as_text_and_as_rows_are_cached_apart(read):
    assert ids_of(read('{"text": "a"}', "a.jsonl")) != ids_of(read('{"text": "a"}', "a.txt"))


@pytest.mark.parametrize("from_a_model", [False, True])
def test_a_text_file_in_pieces_gives_the_tokens_of_the_whole(read, monkeypatch, from_a_model):
    ByteTokenizer().save(read.folder / "model")
    tokenizer = load_tokenizer(read.folder / "model" if from_a_model else None)
    monkeypatch.setitem(cache.TOKENISED_AT_ONCE, cache.VERSION, 16)
    monkeypatch.setattr(formats, "BATCH_CHARACTERS", 40)
    text = "".join(f"line {n} é\n" for n in range(30))
    assert ids_of(read(text, "a.txt", tokenizer=tokenizer)) == [[256, *text.encode(), 257]]


def test_all_cores_give_the_same_tokens_and_name_a_bad_row(read, monkeypatch):
    monkeypatch.setattr(formats, "BATCH_CHARACTERS", 100)
    rows = [{"text": f"row {n}"} for n in range(200)]
    done = []
    recipe = read.recipe(read.save(rows, "a.jsonl"))
    built = recipe.build(pool=pool.on_all_cores, progress=done.append)
    assert texts_of(Sequences(built)) == [row["text"] for row in rows]
    assert len(done) > 20 and done == sorted(done) and done[-1] == recipe.size
    with pytest.raises(UserError, match="line 201"):
        read.recipe(read.save([*rows, {"text": {}}], "b.jsonl")).build(pool=pool.on_all_cores)
    assert [path.name for path in recipe.root.iterdir()] == [built.name]


def test_memory_does_not_grow_with_the_corpus(read, monkeypatch):
    monkeypatch.setattr(formats, "BATCH_CHARACTERS", 4000)
    monkeypatch.setattr(index, "AT_ONCE", 100)
    monkeypatch.setitem(cache.PACKED_AT_ONCE, cache.VERSION, 100)

    def peak(count):
        path = read.save([{"text": "word " * (1 + n % 9)} for n in range(count)], f"{count}.jsonl")
        (recipe := read.recipe(path, pack=True, seq_len=64)).name()
        tracemalloc.start()
        tokens = Sequences(recipe.build()).tokens
        peak, _ = tracemalloc.get_traced_memory()[1], tracemalloc.stop()
        assert tokens == sum(7 + 5 * (n % 9) for n in range(count))
        return peak

    assert peak(8000) < 1.3 * peak(1000)


def test_a_large_file_is_read_for_its_digest_again_only_when_it_changes(read, monkeypatch):
    monkeypatch.setattr(corpus, "WORTH_REMEMBERING", 1)
    path = read.save("one", "a.txt")
    name, again = read.recipe(path).name(), read.recipe(path)
    with monkeypatch.context() as patch:
        patch.setattr(DataFile, "open", None)
        assert again.name() == name
    os.utime(read.save("two", "a.txt"), (1, 1))
    assert read.recipe(path).name() != name


def test_a_mixture_gives_each_path_its_share_and_its_own_epochs(read):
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
    assert texts_of(Sequences(read.cache, held_out=True)) == ["i", "j", "FGH"]


def test_what_prepare_has_built_is_found_by_a_run(read, monkeypatch, capsys):
    monkeypatch.chdir(read.folder)
    rows = [{"question": "2+2?", "answer": 4}, {"question": "?" * 99, "answer": "a"}]
    read.save([*rows, {"question": "\x1b[2J", "answer": None}], "a.jsonl")
    config = load_config(["data.path=a.jsonl", "data.seq_len=32"])
    tokens = prepare(config)
    said = capsys.readouterr().out
    assert "Of 3 rows, 1 cut at data.seq_len and 2 without a target" in said
    assert "<s>2+2?\\n⟦4</s>⟧" in said
    monkeypatch.setattr(cache.Recipe, "build", None)
    assert (
        prepare_job(config, find_model(config.model), RunFolder(read.folder / "r")).tokens == tokens
    )
    with pytest.raises(UserError, match="is not a run"):
        export(load_config(["run.dir=runs"]))
