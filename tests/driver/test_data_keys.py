"""`data.columns` and `data.max_rows` give the tokens of a file that was edited to match."""

import os
from contextlib import suppress
from dataclasses import replace
from http.server import BaseHTTPRequestHandler

import pytest

from orchestrator import UserError, load_config
from orchestrator.commands.setup.data_summary import describe_data
from orchestrator.record.display import Display
from tests.support.data import Reader, jsonl, rows_in, texts_of
from tests.support.formats import SAVED, SHAPES
from tests.support.web import serving

MINE = {"prompt": "problem", "completion": "Solution"}
NUMBERED = [{"text": f"row {n}"} for n in range(8)]


@pytest.fixture
def read(tmp_path):
    return Reader(tmp_path)


def tokens(read, content, name="rows.jsonl", **keys):
    read(content, name, **keys)
    return rows_in(read.cache)


@pytest.mark.parametrize("name", SAVED)
def test_both_keys_in_every_format(read, name):
    ours = SHAPES["exchange"]
    rivals = {"text": "no", "prompt": "no", "answer": "no", "input": "no"}
    theirs = [{"problem": r["prompt"], "solution": r["completion"], **rivals} for r in ours]
    keys = {"columns": MINE | {"input": None}, "max_rows": 5}
    assert tokens(read, SAVED[name](theirs), name, **keys) == tokens(read, ours[:5])


@pytest.mark.parametrize(
    ("row", "columns", "meant"),
    [
        ({"q": "a", "answer": "b", "text": "c"}, {"prompt": "q"}, {"prompt": "a", "answer": "b"}),
        ({"body": "a", "input_ids": [1, 2], "text": "c"}, {"text": "body"}, {"text": "a"}),
        (
            {"text": "a", "n": "b"},
            {"prompt": "text", "answer": "n"},
            {"prompt": "a", "answer": "b"},
        ),
        ({"a": "a", "A": "b"}, {"text": "a"}, {"text": "a"}),
        ({"x": [1, 2, 3], "y": [-100, -100, 0]}, {"input_ids": "x", "labels": "y"}, None),
    ],
)
def test_the_named_columns_decide_how_a_row_is_read(read, row, columns, meant):
    meant = meant or dict(zip(columns, row.values(), strict=True))
    assert tokens(read, [row], columns=columns) == tokens(read, [meant])


@pytest.mark.parametrize("name", ["array.json", "plain.csv", "a.parquet"])
@pytest.mark.parametrize(
    ("columns", "message"),
    [
        (MINE, "no column Solution, which data.columns.completion names. It has: problem, text"),
        ({"text": "bdy"}, "no column bdy, .* It has: problem, text"),
        ({"system": "sys"}, "no column sys"),
        ({"problem": "prompt"}, "Our name comes first: data.columns.prompt=problem"),
        ({"promt": "problem"}, "Did you mean prompt?"),
        ({"text": None}, "data.columns.prompt=NAME"),
    ],
)
def test_wrong_columns(read, name, columns, message):
    with pytest.raises(UserError, match=message):
        read(SAVED[name]([{"problem": "a", "text": "b"}]), name, columns=columns)


def test_the_forms_of_the_key():
    for words in (
        ["data.columns={prompt:problem,completion:Solution}"],
        ["data.columns.prompt=problem", "data.columns.completion=Solution"],
        ["data.columns=prompt:problem", "data.columns=completion:Solution"],  # as bash expands it
    ):
        assert load_config(["data.path=a.csv", *words]).data.columns == MINE


def test_max_rows_applies_to_each_path_and_not_to_the_eval_path(read):
    for name, rows in {"in/a": NUMBERED[:2], "in/b": NUMBERED[2:4], "other": NUMBERED[4:]}.items():
        read.save(rows, f"{name}.jsonl")
    read.save("{broken", "in/c.jsonl")
    paths = str(read.folder / "in"), str(read.folder / "other.jsonl"), read.save("a\nb", "t.txt")
    expected = ["row 0", "row 1", "row 2", "row 4", "row 5", "row 6", "a\nb"]
    assert texts_of(read.at(paths, max_rows=3, weights=(1, 1, 1))) == expected
    assert texts_of(read.at(paths[1], max_rows=3, eval_fraction=0.3)) == ["row 4", "row 5"]
    spec = read.cache_spec(paths[2], max_rows=1, eval_path=paths[1])
    assert len(rows_in(replace(spec, eval_only=True).build(), for_eval=True)) == 4
    spec = replace(spec, data=replace(spec.data, path=paths[1]), eval_only=True)  # as in evaluate
    assert len(rows_in(spec.build(), for_eval=True)) == 1


def test_the_fingerprint_covers_the_rows_that_are_read_and_the_columns(read):
    def name(rows, **keys):
        return read.cache_spec(read.save(rows, "rows.jsonl"), **keys).name()

    first = name(NUMBERED, max_rows=3)
    assert first == name(jsonl(NUMBERED[:3]) + "{broken", max_rows=3)
    assert first not in (name(NUMBERED, max_rows=4), name(NUMBERED[::-1], max_rows=3))
    row = [{"a": "1", "b": "2"}]
    assert name(row, columns={"text": "a"}) != name(row, columns={"text": "b"})


def test_the_rest_of_a_huge_file_is_neither_hashed_nor_downloaded(read):
    start, sent = jsonl(NUMBERED * 20_000).encode(), []
    os.truncate(path := read.save(start, "huge.jsonl"), 2**40)  # The rest is a hole in the file.
    assert texts_of(read.at(path, max_rows=2)) == ["row 0", "row 1"]

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(200)
            self.send_header("Content-Length", str(100 * len(start)))
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            with suppress(ConnectionError):
                for _ in range(100):
                    sent.append(self.wfile.write(start))

    with serving(Handler) as url:
        assert texts_of(read.at(f"{url}/huge.jsonl", max_rows=2)) == ["row 0", "row 1"]
    assert 0 < len(sent) < 100


def test_a_mixture_shows_each_source_and_may_have_both_kinds_of_names(read, capsys):
    maths = read.save([{"problem": "1+1=", "solution": "2"}] * 2, "maths.jsonl")
    spec = read.cache_spec((maths, read.save(NUMBERED, "web.jsonl")), columns=MINE, weights=(3, 1))
    describe_data(spec, spec.build(), None, Display())
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines[1:4] == [
        "rows cut tokens targets drawn passes per epoch source",
        "2 0 14 4 75.0% 3.75 maths.jsonl",
        "8 0 56 48 25.0% 0.31 web.jsonl",
    ]
    assert lines[-3].startswith("Sample maths.jsonl: ") and "1+1=⟦2" in lines[-3]
    assert lines[-2] == "web.jsonl: ⟦row 0⟧"
