import json
import random
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.config.schema import DataConfig
from orchestrator.config.values import changed
from orchestrator.control.prepare import prepare
from orchestrator.data import cache, files, packing
from orchestrator.data.sequences import Sequences, shuffled
from orchestrator.data.tokenizer import ByteTokenizer, load_tokenizer
from orchestrator.record.folder import RunFolder
from strategies import UserError


@pytest.fixture
def read(tmp_path):
    def read(content, name="rows.jsonl", tokenizer=None, **keys):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        data = DataConfig(path=str(tmp_path / name), **{"seq_len": 32, "pack": False} | keys)
        files.look_over(data)
        return Sequences(cache.prepare(data, tokenizer or ByteTokenizer(), 259, tmp_path / "cache"))

    return read


def ids_of(sequences):
    return [sequences[number].ids.tolist() for number in range(len(sequences))]


def test_a_text_file_is_one_document_that_goes_on_in_the_next_sequence(read):
    sequences = read("\ufeffab\r\né", "text.txt", seq_len=4)
    assert ids_of(sequences) == [[256, 97, 98, 10], [195, 169, 257]]
    assert sequences[1].labels.tolist() == [169, 257, -100]


def test_jsonl_as_people_save_it(read):
    rows = '\ufeff{"text": "a\u2028b"}\r\n\r\n{"text": null}\r\n  {"text": "007", "n": 1}'
    assert ids_of(read(rows)) == [[256, *"a\u2028b".encode(), 257], [256, *b"007", 257]]


def test_another_field(read):
    assert ids_of(read('{"body": "a"}', text_field="body")) == [[256, 97, 257]]


def test_packed_rows_restart_their_positions_and_no_target_crosses_a_border(read):
    rows = '{"input_ids": [1, 2, 3], "labels": [1, -100, 9]}\n{"input_ids": [4, 5]}'
    (row,) = read(rows, pack=True).batch(1, 1, 0)
    assert row.ids.tolist() == [1, 2, 3, 4, 5]
    assert row.positions.tolist() == [0, 1, 2, 0, 1]
    assert row.labels.tolist() == [-100, 9, -100, 5, -100]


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


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        ("", "a.txt", "a.txt is empty"),
        (" \n\n", "a.jsonl", "a.jsonl is empty"),
        ('{"text": "a"}\n\n{"text": \n', "a.jsonl", "a.jsonl, line 3 is not valid JSON"),
        ('{"text": "a"}\n' * 3000 + "}", "a.jsonl", "line 3001 is not valid JSON"),
        ('[{"text": "a"}]', "a.jsonl", "line 1 starts a JSON array"),
        ('{"body": "a", "id": 1}', "a.jsonl", "It has: body, id. Set data.text_field"),
        ('{"text": 7}', "a.jsonl", "must be a string"),
        ('{"text": "\\ud83d"}', "a.jsonl", "surrogate"),
        ('{"input_ids": [1, 2.5]}', "a.jsonl", "list of whole numbers"),
        ('{"input_ids": [1, 259]}', "a.jsonl", "line 1 has the token id 259"),
        ('{"input_ids": [1, 2], "labels": [1, -1]}', "a.jsonl", "token id -1"),
        ('{"input_ids": [1, 2], "labels": [1]}', "a.jsonl", "2 input_ids and 1 labels"),
        ('{"input_ids": [1, 2], "labels": [1, -100]}', "a.jsonl", "Nothing in .* can be learnt"),
        ("café".encode("latin-1"), "a.txt", "not UTF-8"),
        ("text".encode("utf-16-le"), "a.txt", "UTF-16"),
        ("a,b", "a.csv", "Save it as text or as JSONL"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_file_is_named_with_its_line(read, content, name, message):
    with pytest.raises(UserError, match=message):
        read(content, name)


def test_a_document_past_the_limit_is_refused(read, monkeypatch):
    monkeypatch.setattr(files, "DOCUMENT_LIMIT", 20)
    with pytest.raises(UserError, match="line 2: a document may have 20 characters"):
        read('{"text": "a"}\n' + json.dumps({"text": "a" * 30}))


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
    lengths = random.Random(0).choices(range(20, 700), k=3000)
    assert len(packing.pack(packing.cut(lengths, 1024), 1024)) * 1024 < 1.02 * sum(lengths)


def test_epochs_round_up_to_whole_steps(run):
    length = {"train.steps": None, "train.epochs": 2, "train.global_batch": 4}
    assert prepare(changed(run.job.config, length), run.model, RunFolder(run.folder)).steps == 6


def test_a_file_that_changed_under_a_run_is_noticed(run):
    folder = RunFolder(run.folder)
    folder.begin(prepare(run.job.config, run.model, folder).config)
    with (run.folder / "rows.jsonl").open("a") as file:
        file.write('{"input_ids": [1, 2]}')
    with pytest.raises(UserError, match="has changed since the run"):
        prepare(run.job.config, run.model, RunFolder(run.folder))


def test_the_same_bytes_as_text_and_as_rows_are_cached_apart(read):
    assert ids_of(read('{"text": "a"}', "a.jsonl")) != ids_of(read('{"text": "a"}', "a.txt"))
