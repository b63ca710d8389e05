"""These tests cover how data files are found and read, and the errors that bad files give."""

import gzip
import json
from functools import partial
from http.server import SimpleHTTPRequestHandler
from pathlib import Path

import pytest
from huggingface_hub import constants

from orchestrator.data.files import formats
from orchestrator.data.files.locate import locate
from strategies import UserError
from tests.support.data import ids_of, jsonl, texts_of
from tests.support.formats import SAVED, SHAPES, TEXTS, table
from tests.support.web import serving


def test_an_undetectable_encoding_must_be_named(read):
    content = "text\r\ncafé €\r\n".encode("cp1252")
    with pytest.raises(UserError, match=r"a\.csv is not utf-8 .*data\.encoding=cp1252"):
        read(content, "a.csv")
    assert texts_of(read(content, "a.csv", encoding="cp1252")) == ["café €"]


def test_a_row_with_null_or_blank_text_is_skipped(read):
    rows = [{"text": "a"}, {"text": None}, {"text": " "}, {"text": "b"}]
    assert (
        texts_of(read(rows)) == texts_of(read(SAVED["a.parquet"](rows), "a.parquet")) == ["a", "b"]
    )


def test_a_column_whose_type_changes_late(read):
    rows = [{"text": n, "other": n} for n in range(3000)] + [{"text": "x", "other": [{}]}]
    wanted = [*map(str, range(3000)), "x"]
    assert texts_of(read(rows)) == texts_of(read(table(rows), "a.csv")) == wanted


@pytest.mark.parametrize("name", ["a.jsonl.gz", "array.json", "plain.csv", "a.parquet"])
def test_one_huge_row_is_read_and_one_past_the_limit_is_refused(read, monkeypatch, name):
    content = SAVED[name]([{"text": "a"}, {"text": "b" * 1_200_000}, {"text": "c"}])
    assert read(content, name).tokens == 1_200_008
    monkeypatch.setattr(formats, "ROW_LIMIT", 100_000)
    with pytest.raises(UserError, match=r"(line|row) [23]: a row may have 100,000 characters"):
        read(content, name)


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        ("", "a.txt", "a.txt is empty"),
        (" \n\n", "a.jsonl", "a.jsonl is empty"),
        ("text\n", "a.csv", "a.csv is empty"),
        ('{"text": "a"}\n\n{"text": \n', "a.jsonl", "a.jsonl, line 3 is not valid JSON"),
        ('[{"text": "a"}, {"text" 1}]', "a.json", "row [12] is not valid JSON"),
        ('["a"]', "a.json", "row 1 is not an object"),
        ('{"body": "a", "id": 1}', "a.jsonl", "line 1 .* It has: body, id. Set data.text_field"),
        ("body;id\na;1", "a.csv", "It has: body, id. Set data.text_field"),
        (SAVED["a.parquet"]([{"body": "a"}]), "a.parquet", "It has: body. Set data.text_field"),
        ("id,type,body\n1,image,a\n2,text,b", "a.csv", "It has: id, type, body"),
        ('id\ttext\n1\t"a\n2\tb\n3\t5"', "a.tsv", "line 2 opens a quote"),
        ("id,text\n1,a\n2,b, c", "a.csv", "line 3 has 3 cells, but the header has 2"),
        ('id,text\n1,a\n2,"b\n3,c', "a.csv", "line 3 is not valid"),
        ('{"text": {"a": 1}}', "a.jsonl", "line 1: text must be a string"),
        ('{"text": "\\ud83d"}', "a.jsonl", "surrogate"),
        ('{"input_ids": [1, 2.5]}', "a.jsonl", "list of whole numbers"),
        ('{"input_ids": [1, 259]}', "a.jsonl", "line 1 has the token id 259"),
        ('{"input_ids": [1, 2], "labels": [1, -1]}', "a.jsonl", "token id -1"),
        ('{"input_ids": [1, 2], "labels": [1]}', "a.jsonl", "2 input_ids and 1 labels"),
        ('{"input_ids": [1, 2], "labels": [1, -100]}', "a.jsonl", "Nothing in .* is a target"),
        ('{"messages": [{"role": "bob", "content": "a"}]}', "a.jsonl", "turn 1 has the role 'bob'"),
        ('{"messages": [{"role": "user", "body": "a"}]}', "a.jsonl", "turn 1 has no content"),
        (
            [{"prompt": [{"role": "user", "content": [{"type": "image"}]}], "answer": "a"}],
            "a.jsonl",
            "image",
        ),
        ("some\0thing", "a.bin", "NUL bytes"),
        ("not Parquet", "a.parquet", "Cannot read .*a.parquet"),
        (gzip.compress(b"a" * 999, mtime=0)[:-9], "a.txt.gz", "Cannot read .*a.txt.gz"),
        ("PK", "a.xlsx", "Save the data as"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_file_is_named_with_its_row(read, content, name, message):
    with pytest.raises(UserError, match=message):
        read(content, name)


def test_folders_and_globs(read):
    for name in ("train-1.txt", "sub/train-0.txt", "test.txt", "README.md", ".git/a.txt", "a.png"):
        read.save(name, f"set [1]/{name}")
    folder = str(read.folder / "set [1]")
    assert texts_of(read.at(folder)) == ["sub/train-0.txt", "train-1.txt"]
    assert locate(folder)[0].ignored == ["a.png", "test.txt"]
    assert [Path(file.name).name for file in locate(folder, for_eval=True)[0].files] == ["test.txt"]
    assert texts_of(read.at(f"{read.folder}/set*/t*.txt")) == ["test.txt", "train-1.txt"]
    with pytest.raises(UserError, match="No file matches"):
        read.at(f"{read.folder}/*.csv")


def test_urls(read):
    with serving(partial(SimpleHTTPRequestHandler, directory=read.folder)) as url:
        for name in ("a.parquet", "a.jsonl.gz", "a.zip"):
            read.save(SAVED[name](SHAPES["text"]), name)
            assert texts_of(read.at(f"{url}/{name}?signature=a.b")) == TEXTS
        with pytest.raises(UserError, match=r"Cannot fetch .*404"):
            read.at(f"{url}/b.txt")


class Hub(SimpleHTTPRequestHandler):
    """This handler imitates the Hugging Face Hub, with the single data set me/notes."""

    FILES = (("train.jsonl", jsonl(SHAPES["ids"]).encode()), ("test.jsonl", b"{}"))

    def do_GET(self):
        path, files = self.path.partition("?")[0], dict(self.FILES)
        body = files.get(path.rpartition("/")[2]) or b'{"id": "me/notes"}'
        if "/tree/" in path:
            listed = [{"type": "file", "path": n, "size": len(b), "oid": n} for n, b in self.FILES]
            body = json.dumps(listed).encode()
        self.send_response(200 if "/me/notes" in path else 404)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("X-Error-Code", "RepoNotFound")
        self.end_headers()
        self.wfile.write(body)


def test_a_hub_id(read, monkeypatch):
    with serving(Hub) as url:
        files = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", files)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        assert ids_of(read.at("me/notes")) == [row["input_ids"] for row in SHAPES["ids"]]
        with pytest.raises(UserError, match="neither a file nor a data set"):
            read.at("me/other")
