"""Users' files: every format, as people and their programs save them."""

import bz2
import csv
import gzip
import io
import json
import lzma
import threading
import zipfile
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest
from huggingface_hub import constants

from orchestrator.data import formats
from orchestrator.data.locate import locate
from strategies import UserError
from tests.support.data import ids_of, jsonl, texts_of

TEXTS = ["null", "NA", "007", "1.50", 'a, "b"; c\td', "two\nlines", "café €", "a\u2028b\u2029c"]
SHAPES = {
    "text": [{"id": str(n), "text": text} for n, text in enumerate(TEXTS)],
    "exchange": [{"prompt": text, "completion": text[::-1]} for text in TEXTS],
    "chat": [
        {"messages": [{"role": "user", "content": text}, {"role": "assistant", "content": text}]}
        for text in TEXTS
    ],
    "ids": [{"input_ids": [n, 2, 3], "labels": [-100, -100, n]} for n in range(8)],
}


def table(rows, delimiter=","):
    writer = csv.writer(file := io.StringIO(), delimiter=delimiter)  # with CRLF
    writer.writerow(rows[0])
    for row in rows:
        writer.writerow(c if isinstance(c, str) else json.dumps(c) for c in row.values())
    return file.getvalue()


def columnar(write, rows):
    write(pa.Table.from_pylist(rows), file := io.BytesIO())
    return file.getvalue()


def arrow_stream(data, file):
    with pa.ipc.new_stream(file, data.schema) as writer:
        writer.write_table(data, 3)


def zipped(rows):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("in/b.csv", table(rows[3:]))
        archive.writestr("in/a.jsonl", jsonl(rows[:3]))
        archive.writestr("__MACOSX/in/._a.jsonl", "\0")
    return file.getvalue()


def as_on_windows(text):
    return text.replace("\r\n", "\n").replace("\n", "\r\n")


SAVED = {
    "array.json": lambda rows: json.dumps(rows, indent=2),
    "array.jsonl": json.dumps,
    "indented.json": lambda rows: "\n".join(json.dumps(row, indent=2) for row in rows),
    "notepad.jsonl": lambda rows: as_on_windows(jsonl(rows).replace("\n", "\n \n")).encode(
        "utf-8-sig"
    ),
    "powershell.jsonl": lambda rows: as_on_windows(jsonl(rows)).encode("utf-16"),
    "plain.csv": table,
    "EXCEL.CSV": lambda rows: as_on_windows(table(rows) + ",\n,\n").encode("utf-8-sig"),
    "german.csv": lambda rows: "sep=;\r\n" + table(rows, ";"),
    "titled.csv": lambda rows: "My data, so far\n\n" + table(rows)[0].upper() + table(rows)[1:],
    "unicode.tsv": lambda rows: table(rows, "\t").encode("utf-16"),
    "a.parquet": partial(columnar, partial(pyarrow.parquet.write_table, row_group_size=3)),
    "a.feather": partial(columnar, pyarrow.feather.write_feather),
    "a.arrow": partial(columnar, arrow_stream),
    "a.jsonl.gz": lambda rows: gzip.compress(jsonl(rows).encode()),
    "a.csv.bz2": lambda rows: bz2.compress(table(rows).encode()),
    "a.json.xz": lambda rows: lzma.compress(json.dumps(rows).encode()),
    "a.jsonl.zst": lambda rows: pa.compress(jsonl(rows).encode(), "zstd", asbytes=True),
    "a.zip": zipped,
}


@pytest.mark.parametrize("name", SAVED)
def test_the_same_rows_give_the_same_tokens(read, name):
    assert texts_of(read(SAVED[name](SHAPES["text"]), name)) == TEXTS
    for rows in SHAPES.values():
        read(rows)
        wanted = (read.cache / "tokens").read_bytes()
        assert len(read(SAVED[name](rows), name)) == len(rows)
        assert (read.cache / "tokens").read_bytes() == wanted


def test_an_encoding_without_a_mark_is_asked_for(read):
    content = "text\r\ncafé €\r\n".encode("cp1252")
    with pytest.raises(UserError, match=r"a\.csv is not utf-8 .*data\.encoding=cp1252"):
        read(content, "a.csv")
    assert texts_of(read(content, "a.csv", encoding="cp1252")) == ["café €"]


def test_a_null_text_is_no_row(read):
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
        ("id,text\n1,a\n2,b, c", "a.csv", "line 3 has 3 cells, and the header 2"),
        ('id,text\n1,a\n2,"b\n3,c', "a.csv", "line 3 is not valid"),
        ('{"text": {"a": 1}}', "a.jsonl", "line 1: text must be a string"),
        ('{"text": "\\ud83d"}', "a.jsonl", "surrogate"),
        ('{"input_ids": [1, 2.5]}', "a.jsonl", "list of whole numbers"),
        ('{"input_ids": [1, 259]}', "a.jsonl", "line 1 has the token id 259"),
        ('{"input_ids": [1, 2], "labels": [1, -1]}', "a.jsonl", "token id -1"),
        ('{"input_ids": [1, 2], "labels": [1]}', "a.jsonl", "2 input_ids and 1 labels"),
        ('{"input_ids": [1, 2], "labels": [1, -100]}', "a.jsonl", "Nothing in .* can be learnt"),
        ('{"messages": [{"role": "user", "content": "a"}]}', "a.jsonl", "Nothing in"),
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
    assert locate(folder)[0].left_out == ["a.png", "test.txt"]
    assert [Path(file.name).name for file in locate(folder, held_out=True)[0].files] == ["test.txt"]
    assert texts_of(read.at(f"{read.folder}/set*/t*.txt")) == ["test.txt", "train-1.txt"]
    with pytest.raises(UserError, match="No file matches"):
        read.at(f"{read.folder}/*.csv")


@contextmanager
def serving(handler):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_urls(read):
    with serving(partial(SimpleHTTPRequestHandler, directory=read.folder)) as url:
        for name in ("a.parquet", "a.jsonl.gz", "a.zip"):
            read.save(SAVED[name](SHAPES["text"]), name)
            assert texts_of(read.at(f"{url}/{name}?signature=a.b")) == TEXTS
        with pytest.raises(UserError, match=r"Cannot fetch .*404"):
            read.at(f"{url}/b.txt")


class Hub(SimpleHTTPRequestHandler):
    """Has the data set me/notes."""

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
