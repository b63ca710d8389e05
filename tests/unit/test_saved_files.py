"""These tests read files as people and their programs save them: rightly, or not at all."""

import gzip
import io
import json
import pickle
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from orchestrator.config.schema import DataConfig
from orchestrator.data.files import formats, json_rows
from orchestrator.data.files.locate import locate
from strategies import UserError
from tests.support.data import jsonl, texts_of
from tests.support.formats import SAVED, arrow_stream

ROWS = [{"text": "café"}, {"text": "b"}]
TURNS = [{"role": "user", "content": "it's"}, {"role": "assistant", "content": "a\nb", "weight": 1}]
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"


@pytest.fixture
def values(read):
    """Returns a function that saves a file, and returns the rows that are read from it."""

    def of(content, name, version=3, **keys):
        (file,) = locate(read.save(content, name), version=version)[0].files
        batches = formats.batches(file, DataConfig(**keys), version)
        return [record.value for batch in batches for record in batch.records]

    return of


def tar():
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        archive.addfile(tarfile.TarInfo("a.txt"))
    return file.getvalue()


def parquet(columns, features=None, write=pq.write_table):
    metadata = {"huggingface": json.dumps({"info": {"features": features}})} if features else None
    write(pa.table(columns, metadata=metadata), file := io.BytesIO())
    return file.getvalue()


def short(value):
    return str(value)[:30]


@pytest.mark.parametrize(
    ("content", "name", "keys"),
    [
        (jsonl(ROWS), "a.jsonlines", {}),
        (jsonl(ROWS).replace("\n", "\r"), "a.jsonl", {}),
        (jsonl(ROWS), "a.jsonl.txt", {"format": "json"}),
        (SAVED["a.parquet"](ROWS), "download", {"format": "parquet"}),
        ('[{"text": "café", "score": NaN},\r{"text": NaN}, {"text": "b"},]', "a.json", {}),
        ("text\rcafé\rb", "a.csv", {}),
        ("id,text\n1,café\n2,b", "a.tsv", {}),
        (",text\n0,café\n1,b", "a.csv", {}),
        ("text,,\ncafé,,\nb,,", "a.csv", {}),
        ("id,text\n1,café,\n2,b,", "a.csv", {}),
        ('id, text\n1, "café"\n2, b', "a.csv", {}),
        ("id,id,text\n1,1,café\n2,2,b", "a.csv", {}),
        ("\ufeffid,text\n1,café\n\ufefftext,id\nb,2", "a.csv", {}),
        ("text\ncafé\nb".encode("utf-8-sig"), "a.csv", {"encoding": "cp1252"}),
        ("text\ncafé\nb".encode("utf-16"), "a.csv", {"encoding": "cp1252"}),
        (parquet({"text": ["café".encode(), b"b"], "image": [b"\xff", b""]}), "a.parquet", {}),
        (parquet({"text": pa.array(["café", "b"]).dictionary_encode()}), "a.parquet", {}),
    ],
    ids=short,
)
def test_a_file_gives_the_rows_of_a_clean_one(read, content, name, keys):
    assert texts_of(read(content, name, **keys)) == ["café", "b"]


@pytest.mark.parametrize(
    ("content", "name", "keys", "text"),
    [
        ("sep=;\ntext\nHello, world", "a.csv", {}, "Hello, world"),
        ('"id, old",text\n1, a', "a.csv", {}, " a"),
        ('id\ttext\n1\t"Hi," she said', "a.tsv", {"quoting": False}, '"Hi," she said'),
        (jsonl(ROWS), "a.txt", {"format": "text"}, jsonl(ROWS)),
        ("<html><p>a", "a.html", {}, "<html><p>a"),
        ("Text, he said, is all.\nYes, it is.", "a.txt", {}, "Text, he said, is all.\nYes, it is."),
        ("Spaß…\nIRMÃ é".encode("cp1252"), "a.txt", {"encoding": "cp1252"}, "Spaß…\nIRMÃ é"),
        ("\ufeffa\r\ufeffb", "a.txt", {}, "a\nb"),
    ],
    ids=short,
)
def test_text_that_resembles_a_mistake_is_read(read, content, name, keys, text):
    assert texts_of(read(content, name, **keys)) == [text]


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        ("text,\nHello, world", "a.csv", "line 2 has ' world' in column 2, which has no name"),
        ("text,,id\nHello, world,1", "a.csv", "line 2 has ' world' in column 2"),
        ("id,text\n1,Hello\nworld\n2,b", "a.csv", "line 3 has 1 cell, but the header has 2"),
        ("text\na\nDear Sir,", "a.csv", "line 3 has 2 cells, but the first row has 1"),
        ("text\nHello, world", "a.csv", "line 2 has 2 cells.*sep=;"),
        ("```csv\ntext\na\n```", "a.csv", "code fence"),
        ('[{"text": "a", "text": "b"}]', "a.json", "line 1, row 1: .*two values for 'text'"),
        ('{"prompt": ["a", "b"], "answer": ["c", "d"]}', "a.json", "line 1: answer must be"),
        ("""prompt,answer\n"['{""role"":1}' '{}']",b""", "a.csv", "line 2: .*(turn|list)"),
        ("text,text\na,b", "a.csv", "line 1 has 2 columns named text"),
        ("prompt,Prompt ,answer\na,b,c", "a.csv", "2 columns named prompt"),
        ('id\ttext\n1\t"Hi," she said', "a.tsv", "line 2 is not valid .*data.quoting=false"),
        (
            "prompt,answer\n\"[{'role': 'user', 'content': 'a'}\n {'role': 'user'}]\",b",
            "a.csv",
            "line 2: prompt is a printed Python or NumPy value",
        ),
        ('{"text":{"0":"a","1":"b"},"id":{"0":1,"1":2}}', "a.json", "orient='records'"),
        ('{"columns":["text"],"index":[0],"data":[["a"]]}', "a.json", "orient='records'"),
        ('[\n{"text": "a"},\n{"text":\n"b" "c"}]', "a.json", "line 3, row 2 .* at line 4"),
        ('[{"text": "a"},\n{"text": "b"}', "a.json", "ends too early"),
        ('[{"text": "a"},\n{"text": "b', "a.json", "line 2, row 2 .*ends too early"),
        (jsonl(ROWS), "a.txt", "rows in the json format.*data.format=json.*data.format=text"),
        (json.dumps(ROWS), "a.data", "rows in the json format"),
        ("prompt\tcompletion\r\na\tb".encode("utf-16"), "a.txt", "rows in the tsv format"),
        (SAVED["a.parquet"](ROWS), "a.csv", "rows in the parquet format"),
        (SAVED["a.zip"](ROWS * 2), "a.csv", "a zip archive, or an Excel or Word file"),
        (SAVED["a.zip"](ROWS * 2)[:-30], "a.zip", "not a complete zip archive"),
        ("%PDF-1.4\n1 0 obj", "a.txt", "a PDF file"),
        ("{\\rtf1\\ansi a}", "a.txt", "rich text"),
        (pickle.dumps(ROWS), "a.dat", "a pickle"),
        (tar(), "a.bundle", "an archive"),
        (gzip.compress(b"a", mtime=0), "a.jsonl", r"Add \.gz to its name"),
        (LFS_POINTER, "a.txt", "Git LFS pointer"),
        (LFS_POINTER, "a.parquet", "Git LFS pointer"),
        (LFS_POINTER, "a.jsonl.gz", "Git LFS pointer"),
        ("\n<!DOCTYPE html>\n<title>404</title>", "a.txt", "a web page"),
        ('<?xml version="1.0"?>\n<Error><Code>AccessDenied', "download", "a web page"),
        (b"text\n" + b"a\n" * 9000 + b"caf\xe9", "a.csv", "not utf-8 text, at line 9002"),
        (b"a\r\nb\r\ncaf\xe9", "a.txt", "not utf-8 text, at line 3"),
        ("a\nb".encode("utf-16")[:-1], "a.txt", "not utf-16 text, at line 2"),
        (parquet({"text": [b"a", b"\xff"]}), "a.parquet", "row 2: text cannot be read as text"),
        *(
            (SAVED[n](ROWS)[:-12], n, "Cannot read")
            for n in SAVED
            if n.startswith("a.") and n != "a.zip"
        ),
    ],
    ids=short,
)
def test_a_file_that_would_be_misread_is_refused(read, content, name, message):
    with pytest.raises(UserError, match=message):
        read(content, name)


def test_a_folder_of_two_encodings_is_read_rightly_or_refused(read):
    read.save("café".encode("cp1252"), "data/a.txt")
    read.save("café".encode("utf-8-sig"), "data/b.txt")
    assert texts_of(read.at(str(read.folder / "data"), encoding="cp1252")) == ["café", "café"]
    read.save("é\n".encode("cp1252") + "café".encode(), "data/c.txt")
    with pytest.raises(UserError, match=r"c\.txt, line 2 is UTF-8, but data\.encoding is cp1252"):
        read.at(str(read.folder / "data"), encoding="cp1252")
    with pytest.raises(UserError, match="line 1 is UTF-8"):
        read("Привет, как твои дела?", "a.txt", encoding="cp1251")


def test_json_rows_do_not_depend_on_where_a_read_ends(values, monkeypatch):
    rows = [{"text": "😀 ]} \\" * n, "n": [-1.5e10, None, float("-inf")]} for n in range(6)]
    for size in range(1, 40):
        monkeypatch.setattr(json_rows, "READ_CHARACTERS", size)
        for indent in (None, 1):
            assert list(map(json.loads, values(json.dumps(rows, indent=indent), "a.json"))) == rows


def test_lists_that_pandas_prints_into_csv_are_read(values):
    row = {"prompt": TURNS, "answer": "[{'value': 1}]", "history": [("q", "a")], "text": str(TURNS)}
    cells = ('"' + str(cell).replace('"', '""') + '"' for cell in row.values())
    assert values(f"{','.join(row)}\n{','.join(cells)}", "a.csv") == [
        row | {"history": [["q", "a"]]}
    ]


@pytest.mark.parametrize(
    ("name", "write"), [("a.parquet", pq.write_table), ("a.arrow", arrow_stream)]
)
def test_arrow_types_give_the_values_that_json_would(values, name, write):
    def column(cell, arrow_type=None, feature=None):
        content = parquet({"messages": pa.array([cell], arrow_type)}, {"messages": feature}, write)
        return values(content, name)[0]["messages"]

    as_json = pa.array(map(json.dumps, TURNS), pa.json_())
    uneven = parquet({"messages": pa.ListArray.from_arrays([0, 2], as_json)}, write=write)
    assert values(uneven, name) == [{"messages": TURNS}]
    assert column(json.dumps(TURNS), pa.json_()) == column(TURNS) == TURNS
    assert column(
        [{"role": "a", "content": None}], pa.list_(pa.map_(pa.string(), pa.binary()))
    ) == [{"role": "a", "content": None}]
    roles = {"role": {"_type": "ClassLabel", "names": ["user", "assistant"]}}
    for feature in ([roles], {"_type": "List", "feature": roles}):
        assert column([{"role": 1}, {"role": -1}], None, feature) == [
            {"role": "assistant"},
            {"role": None},
        ]


def test_a_class_label_is_read_as_its_name(read):
    features = {"text": {"_type": "ClassLabel", "names": ["no", "yes"]}}
    content = parquet({"text": [1]}, features)
    assert texts_of(read(content, "a.parquet")) == ["yes"]
    assert texts_of(read(content, "a.parquet", version=2)) == ["1"]


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    ("content", "name", "keys", "texts"),
    [
        ('{"text": "a"}\n{"text": "b"}', "a.jsonlines", {}, ['{"text": "a"}\n{"text": "b"}']),
        ("text,\nHello, world", "a.csv", {}, ["Hello"]),
        ("Title\n\nid;text;text\n1;a;b\n2\nid;text;text\n3; c; d", "a.csv", {}, ["b", " d"]),
        ("café".encode("utf-8-sig"), "a.txt", {"encoding": "cp1252"}, ["ï»¿cafÃ©"]),
        ('[{"text": "a", "text": "b"}]', "a.json", {}, ["b"]),
        (LFS_POINTER, "a.txt", {}, [LFS_POINTER]),
    ],
    ids=short,
)
def test_a_run_of_an_earlier_version_keeps_its_tokens(read, content, name, keys, texts, version):
    assert texts_of(read(content, name, version=version, **keys)) == texts


def test_the_keys_that_change_how_a_file_is_read_change_its_cache(read):
    found = [texts_of(read('text\n"a"', "a.txt", format=name)) for name in ("text", "csv")]
    assert found == [['text\n"a"'], ["a"]]
    assert texts_of(read('text\n"a"', "a.txt", format="csv", quoting=False)) == ['"a"']


def test_a_quoted_tsv_cell_may_hold_code_that_is_indented_with_tabs(values):
    code = "func f() {\n\treturn 1\n}"
    assert values(f'id\ttext\n1\t"{code}"\n', "a.tsv") == [{"id": "1", "text": code}]


def test_flags_and_objects_are_read_as_pandas_prints_them(values):
    content = """text,loss_mask,chat_template_kwargs\na,"[False, True]",{'x': None}"""
    (row,) = values(content, "a.csv")
    assert (row["loss_mask"], row["chat_template_kwargs"]) == ([False, True], {"x": None})


def test_an_image_is_refused_only_in_a_column_that_the_row_uses(read):
    image = [b"\x89PNG"]
    assert texts_of(read(parquet({"text": ["a"], "mask": image}), "a.parquet")) == ["a"]
    with pytest.raises(UserError, match="input must be a string, not bytes"):
        read(parquet({"instruction": ["a"], "input": image, "output": ["b"]}), "b.parquet")
