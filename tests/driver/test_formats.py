"""These tests read every kind of row from every format. Chat rows need `transformers`."""

import pytest

from strategies import UserError
from tests.support.data import ids_of, texts_of
from tests.support.formats import SAVED, SHAPES, TEXTS, table


@pytest.mark.parametrize("name", SAVED)
def test_the_same_rows_give_the_same_tokens(read, name):
    assert texts_of(read(SAVED[name](SHAPES["text"]), name)) == TEXTS
    for rows in SHAPES.values():
        read(rows)
        wanted = (read.cache / "tokens").read_bytes()
        assert len(read(SAVED[name](rows), name)) == len(rows)
        assert (read.cache / "tokens").read_bytes() == wanted


def test_no_column_that_matters_is_lost(read):
    row = {"context": "c", "question": "q", "answer": "a", "history": [["h", "i"]]}
    assert texts_of(read([row])) == ["h\n\ni\n\nc\n\nq\na"]
    assert ids_of(read([{"input_ids": [7, 8, 0], "attention_mask": [1, 1, 0]}])) == [[7, 8]]
    chats = [{"chat": row["messages"]} for row in SHAPES["chat"]]
    wanted = ids_of(read(SHAPES["chat"]))
    assert ids_of(read(table(chats), "a.csv", text_field="chat")) == wanted
    assert texts_of(read('{"text": "a",\n "id": 1}')) == ["a"]
    with pytest.raises(UserError, match=r"in both data\.path and data\.eval_path"):
        read.at(str(read.folder), eval_path=str(read.folder / "a.csv"))


def test_the_named_column_comes_first(read):
    rows = [{"text": "t", "Body": "b", "question": "q", "answer": "a"}]
    found = [texts_of(read(rows, text_field=name)) for name in ("text", "Body", "question")]
    assert found == [["t"], ["b"], ["q\na"]]


def test_a_conversation_without_an_answer_is_refused(read):
    with pytest.raises(UserError, match="Nothing in"):
        read([{"messages": [{"role": "user", "content": "a"}]}])
