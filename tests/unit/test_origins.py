"""These tests trace a step's rows back to their files, and check that against the rows' tokens."""

import json

import pytest

from orchestrator.config.schema import Config, TrainConfig
from orchestrator.data.origins import BUILT_IN, Origin, RowOrigins
from orchestrator.data.sequences import PackedDataset, document_lengths
from orchestrator.data.tokens import cache_files
from orchestrator.data.version import VERSION

BATCH = 3
FILES = ("web/a.jsonl", "web/b.jsonl", "web/c.jsonl", "code.jsonl")


def ids_of(file, document):
    """Each token names its file, its document and its place in that document."""
    return [10_000 * file + 100 * document + place for place in range(2 + 5 * document % 23)]


def build(read, **keys):
    for number, name in enumerate(FILES):
        read.save([{"input_ids": ids_of(number, n)} for n in range(1, 9 + number)], name)
    paths = str(read.folder / "web"), str(read.folder / "code.jsonl")
    spec = read.cache_spec(paths, vocab_size=40_000, seq_len=8, **keys)
    return spec.build(), Config(data=spec.data, train=TrainConfig(global_batch=BATCH, seed=5))


def pieces_of(cache, config, step):
    """Returns the ids of each document, or piece of one, in the rows that the step trains on."""
    rows = PackedDataset(cache, config.data.weights).batch(step, BATCH, config.train.seed)
    ids = iter([int(token) for row in rows for token in row.ids])
    return sorted({tuple(next(ids) for _ in range(n)) for n in document_lengths(rows)})


@pytest.mark.parametrize(
    "keys", [{}, {"pack": True, "eval_fraction": 0.2}, {"weights": (1, 2)}, {"max_rows": 10}]
)
def test_each_piece_of_a_row_is_traced_to_its_file_document_and_tokens(read, keys):
    cache, config = build(read, **keys)
    origins = RowOrigins(cache, config, VERSION)
    for step in range(1, 40):
        expected = [
            (
                str(read.folder / FILES[first // 10000]),
                first // 100 % 100,
                (first % 100, first % 100 + 1 + len(rest)),
            )
            for first, *rest in pieces_of(cache, config, step)
        ]
        assert origins.of_step(step) == expected


def test_a_cache_without_document_ends_opens_with_the_same_checksum_and_names_the_paths(read):
    cache, config = build(read)
    checksum = cache_files.CacheFiles(cache).checksum
    about = json.loads((cache / "about.json").read_text())
    del about["documents"], about["crc32"]
    (cache / "about.json").write_bytes(cache_files.to_json(about))
    for file in cache.glob("document_ends*"):
        file.unlink()
    assert cache_files.CacheFiles(cache).checksum == checksum
    for step in range(1, 20):
        in_code = sorted({first >= 30_000 for first, *_ in pieces_of(cache, config, step)})
        expected = [Origin(config.data.path[is_code]) for is_code in in_code]
        assert RowOrigins(cache, config, VERSION).of_step(step) == expected


def test_a_folder_that_has_lost_a_file_is_named_in_place_of_its_files(read):
    cache, config = build(read)
    (read.folder / FILES[0]).unlink()
    origins = RowOrigins(cache, config, VERSION)
    found = {(o.file, bool(o.document)) for step in range(1, 40) for o in origins.of_step(step)}
    assert found == {(config.data.path[0], False), (config.data.path[1], True)}


def test_the_built_in_data_is_named(read):
    spec = read.cache_spec(None)
    origins = RowOrigins(spec.build(), Config(data=spec.data), VERSION).of_step(1)
    assert {origin.file for origin in origins} == {BUILT_IN}
