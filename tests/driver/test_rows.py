"""Each column of a row is used, obeyed, counted as dropped or refused."""

import json
import tracemalloc

import pytest

from orchestrator.data import encoder
from orchestrator.data.encoder import Encoder
from orchestrator.data.records import dropped
from orchestrator.data.records.rows import Record, read
from orchestrator.data.records.turns import read_turn
from orchestrator.data.tokenizer import ByteTokenizer
from strategies import UserError

IDS, X = {"input_ids": [1, 2, 3, 4]}, -100
TURNS = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]


def encode(*rows, text_field="text", version=3):
    lines = (row if isinstance(row, str) else json.dumps(row) for row in rows)
    records = [Record("line 1", line, 0) for line in lines]
    return Encoder(ByteTokenizer(), 259, 512, text_field, version)(records)


def text_of(encoded):
    return bytes(n for n in encoded.tokens[:, 0].tolist() if n < 256).decode()


@pytest.mark.parametrize(
    ("masks", "labels"),
    [
        ({"completion_mask": [0, 0, 1, 1]}, [X, X, 3, 4]),
        ({"assistant_masks": "[0, 0, 1, 1]"}, [X, X, 3, 4]),
        ({"loss_mask": [0.0, 0.0, 1.0, 1.0]}, [X, X, 3, 4]),
        ({"action_mask": [False, False, True, True]}, [X, X, 3, 4]),
        ({"prompt_length": 2}, [X, X, 3, 4]),
        ({"label": [X, X, 3, 4]}, [X, X, 3, 4]),
        ({"label": True, "position_ids": [0, 1, 2, 3]}, [1, 2, 3, 4]),
        ({"labels": [1, 2, X, 4], "loss_mask": [1, 1, 1, 0], "prompt_len": 1}, [X, 2, X, X]),
        ({"completion_mask": [0, 0, 0, 1], "attention_mask": [0, 1, 1, 1]}, [X, X, 4]),
    ],
    ids=str,
)
def test_masks_are_obeyed(masks, labels):
    encoded = encode(IDS | masks)
    assert (encoded.tokens[:, 1].tolist(), encoded.ends.tolist()) == (labels, [len(labels)])
    assert dropped.describe(encoded.counts) == []


@pytest.mark.parametrize(
    "boundaries",
    [
        *({"position_ids": [0, 1, 0, 1]}, {"seq_lengths": [2, 2]}, {"seq_start_id": [0, 2]}),
        *({"cu_seqlens": [0, 2, 4]}, {"attention_mask": [1, 1, 2, 2]}),
    ],
    ids=str,
)
def test_a_packed_row_is_several_documents(boundaries):
    encoded = encode(IDS | boundaries)
    assert (encoded.ends.tolist(), encoded.counts["targets"]) == ([2, 4], 2)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (IDS | {"loss_mask": [0, 1, 1]}, "4 input_ids, but its loss_mask has 3"),
        (IDS | {"attention_mask": [1, 0]}, "4 input_ids, but its attention_mask has 2"),
        (IDS | {"loss_weights": [0, 0.5, 1, 1]}, "only 0 and 1"),
        (IDS | {"mask": [0, 0, 1, 1]}, "Rename it to loss_mask"),
        (IDS | {"seq_lengths": [3, 3]}, "seq_lengths does not fit"),
        (IDS | {"prompt_length": 9}, "from 0 to 4"),
        ({"text": "a", "completion_mask": [0, 1]}, "completion_mask cannot apply to text"),
        (IDS | {"label": 0}, "label is 0, which marks a bad answer in preference data"),
        ({"prompt": "q", "completion": "a", "label": False}, "preference data"),
        ({"prompt": "q", "completion": "a", "Label": "False"}, "preference data"),
        ({"messages": TURNS, "kto_tag": False}, "kto_tag is False"),
        ({"prompt": "q", "chosen": "a", "rejected": "b"}, "rejected makes this preference data"),
        ({"messages": TURNS, "chosen": "a", "rejected": "b"}, "preference data"),
        ({"question": "q", "chosen_response": "a", "rejected_response": "b"}, "preference data"),
        ({"input": {}, "preferred_output": TURNS, "non_preferred_output": TURNS}, "preference"),
        *(
            ({"prompt": "q", "completion": "a", "history": history}, "history (must|is text)")
            for history in (5, "x", {"q": "a"}, [["q"]], ["qa"])
        ),
        ({"prompt": "q", "completion": ["a"]}, "completion must be a string, or a list of turns"),
        ('{"text": "a", "text": "b"}', "two values for 'text'"),
    ],
    ids=lambda value: str(value)[:60],
)
def test_a_row_that_cannot_be_obeyed_is_refused(row, message):
    with pytest.raises(UserError, match=f"line 1: .*{message}") as refusal:
        encode(row)
    assert "data.text_field" not in str(refusal.value)


def test_the_chosen_column_can_be_named_unless_that_loses_the_prompt():
    pair = {"chosen": "q a", "rejected": "q b"}
    assert text_of(encode(pair, text_field="chosen")) == "q a"
    with pytest.raises(UserError, match="preference data"):
        encode(pair | {"prompt": "q"}, text_field="chosen")


@pytest.mark.parametrize("missing", ["NaN", "Infinity", "-Infinity"])
def test_a_missing_value_as_pandas_writes_it_is_null(missing):
    line = f'{{"instruction": "Name it", "input": {missing}, "output": "Plum", "id": {missing}}}'
    for row in (line, json.loads(line)):  # Parquet gives the number itself.
        encoded = Encoder(ByteTokenizer(), 259, 512, "text")([Record("line 1", row, 0)])
        assert (text_of(encoded), dropped.describe(encoded.counts)) == ("Name it\nPlum", [])
    assert text_of(encode(f'{{"text": {missing}}}', {"text": "NaN"})) == "NaN"


def test_columns_that_are_not_used_are_counted():
    rows = [{"text": "a", "label": 0, "id": 1}, {"text": "b", "id": 2, "note": ""}]
    rows.append({"prompt": "q", "completion": "a", "tools": [{"name": "f"}], "id": 3})
    assert dropped.describe(encode(*rows).counts) == [
        "Columns not used: id (3 rows), label (1 row)",
        "Left out of the conversations: tools (1 row)",
    ]
    counts = encode(*({"text": "a", f"column {n}": 1} for n in range(500))).counts
    assert len(counts) < 110
    assert dropped.describe(counts)[0].startswith("Columns not used: others (40")


def test_a_long_text_is_encoded_in_stretches(monkeypatch):
    monkeypatch.setattr(encoder, "LONG_TEXT", 2**12)
    monkeypatch.setattr(encoder, "STRETCH", 2**10)
    text, lengths = "é and more\n" * 9_000 + "x" * 9_000, []
    whole = ByteTokenizer.encode
    monkeypatch.setattr(
        ByteTokenizer,
        "encode",
        lambda self, chunks: lengths.extend(len(c.text) for c in chunks) or whole(self, chunks),
    )
    tracemalloc.start()
    encoded, peak = encode({"text": text}), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert encoded.tokens[:, 0].tolist() == [256, *text.encode(), 257]
    assert max(lengths) <= 3 * 2**10
    assert peak < 22 * len(encoded.tokens)  # The result alone takes 8 bytes for each token.


def test_earlier_versions_keep_their_tokens():
    """These are the results of the releases that wrote versions 1 and 2."""
    row = IDS | {"completion_mask": [0, 0, 1, 1], "attention_mask": [1, 1, 1, 0], "label": False}
    assert encode(row, version=1).tokens.tolist() == [[1, 1], [2, 2], [3, 3], [4, 4]]
    assert encode(row, version=2).tokens.tolist() == [[1, 1], [2, 2], [3, 3]]
    line = '{"instruction": "Name it", "input": NaN, "output": "Plum", "output": "Fig"}'
    assert text_of(encode(line, version=2)) == "Name it\n\nNaN\nFig"


@pytest.mark.parametrize("row", [IDS, {"text": "ab"}], ids=str)
@pytest.mark.parametrize("flag", ["train", "weight", "loss_weight"])
def test_one_flag_applies_to_a_whole_row_of_text_or_tokens(row, flag):
    encoded = encode(row | {flag: 0}, row | {flag: 1.0})
    assert encoded.tokens.tolist() == encode(row).tokens.tolist()
    assert (encoded.counts["without_target"], dropped.describe(encoded.counts)) == (1, [])


@pytest.mark.parametrize(
    ("row", "beside"),
    [
        (IDS, {"text": "a", "label": 0}),
        (IDS, {"seq_lens": 4}),
        ({"prompt": "q", "completion": "a"}, {"rejected": False}),
        ({"question": "q", "answer": "a"}, {"documents": "[1] Smith", "functions": "sum, len"}),
    ],
    ids=str,
)
def test_an_annotation_is_not_refused(row, beside):
    assert encode(row | beside).tokens.tolist() == encode(row).tokens.tolist()


def test_messages_that_repeat_the_chosen_conversation_are_read():
    bad = [TURNS[0], {"role": "assistant", "content": "b"}]
    pair = {"prompt": "q", "chosen": TURNS, "rejected": bad}
    conversation, unused = read(Record("line 1", pair | {"messages": TURNS}, 0), "text")
    assert ([turn.text for turn in conversation.turns], unused) == (["q", "a"], list(pair))
    with pytest.raises(UserError, match="preference data"):
        encode(pair | {"messages": bad})


def test_a_turn_s_annotations_are_neither_its_text_nor_its_reasoning():
    turn = read_turn(TURNS[1] | {"from": "Ann", "value": 0.7, "thinking": False}, "turn 2")
    assert (turn.role, turn.text, turn.reasoning) == ("assistant", "a", "")
    assert (turn.extras, turn.dropped) == ({"from": "Ann", "value": 0.7}, {"thinking"})
