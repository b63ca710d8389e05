"""This module saves sample rows in each format and dialect that users' programs produce."""

import bz2
import csv
import gzip
import io
import json
import lzma
import zipfile
from functools import partial

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet

from tests.support.data import jsonl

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
    "a.jsonl.gz": lambda rows: gzip.compress(jsonl(rows).encode(), mtime=0),
    "a.csv.bz2": lambda rows: bz2.compress(table(rows).encode()),
    "a.json.xz": lambda rows: lzma.compress(json.dumps(rows).encode()),
    "a.jsonl.zst": lambda rows: pa.compress(jsonl(rows).encode(), "zstd", asbytes=True),
    "a.zip": zipped,
}
"""Maps a file name to a function that turns rows into the content of that file."""
