"""These tests damage each file of a token cache, at a run's start and while it is being read."""

import json
import random
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from orchestrator import UserError
from orchestrator.commands.setup import cache_finder
from orchestrator.commands.setup.token_caches import repair, tokenise
from orchestrator.config.values import build, with_overrides
from orchestrator.data.sequences import PackedDataset
from orchestrator.data.tokenizer import ByteTokenizer
from orchestrator.data.tokens.blocks import DamagedCache
from orchestrator.data.tokens.cache import TokenCacheSpec
from orchestrator.data.tokens.cache_files import DOCUMENT_ENDS, FILES, CacheFiles
from orchestrator.protocol.spec import TrainSpec
from orchestrator.record.folder import RunFolder
from tests.support.data import DAMAGES, contents, overwrite_middle, rows_in
from tests.support.fake_cluster import RecordingDisplay


class OtherTokens(ByteTokenizer):
    """This has the identity of `ByteTokenizer`, as a tokenizer has under another library."""

    def encode(self, chunks):
        return [ids[1:] for ids in super().encode(chunks)]


class Run:
    """This is the part of a run that concerns its tokens."""

    def __init__(self, read, settings):
        draw = random.Random(0)
        rows = [{"text": draw.randbytes(draw.randint(1, 30)).hex()} for _ in range(250)]
        self.folder, self.display = RunFolder(read.folder), RecordingDisplay()
        text_config = SimpleNamespace(vocab_size=259)
        self.model = SimpleNamespace(tokenizer=ByteTokenizer(), text_config=text_config)
        paths = {"run.dir": str(read.folder), "data.path": read.save(rows, "rows.jsonl")}
        self.config = build(paths | {"data.seq_len": 128} | settings)

    def start(self):
        self.display.text = ""
        self.tokens = tokenise(self.config, self.model, self.folder, self.display)
        self.folder.saved_config = self.config
        return self.tokens.train

    def repair(self):
        train, held_out = self.tokens
        spec = TrainSpec(self.config, None, train, 1, None, frozenset(), held_out)
        return repair(self.model, self.folder, self.display, spec, lambda: None)

    def begin_under(self, version):
        """Makes this a run of an earlier release, with the files that that release wrote."""
        root = self.folder.path / "tokens"
        spec = TokenCacheSpec(self.config.data, self.model.tokenizer, 259, root, version=version)
        files, old = CacheFiles(spec.build()), root / spec.name()
        old.mkdir()
        del files.arrays[DOCUMENT_ENDS]
        for name, array in files.arrays.items():
            if name == "tokens":
                array.read([(0, len(array))]).tofile(old / name)
            elif version == 2 or not name.startswith("held_out"):
                np.save(old / name, array.read([(0, len(array))]))
        if version == 2:
            about = {name: files.metadata[name] for name in ("version", "counts", "groups")}
            (old / "about.json").write_text(json.dumps(about))
        shutil.rmtree(spec.folder)
        self.folder.metadata["tokens"], self.folder.saved_config = spec.name(), self.config
        return old


@pytest.fixture
def new_run(read, monkeypatch):
    monkeypatch.chdir(read.folder)
    return lambda settings=None: Run(read, settings or {})


@pytest.fixture
def as_if_large(monkeypatch):
    for limit in ("VERIFY_UP_TO_BYTES", "CONVERT_UP_TO_BYTES"):
        monkeypatch.setattr(cache_finder, limit, 0)
    monkeypatch.setattr(cache_finder, "SAMPLED_ROWS", 0)


def assert_no_wrong_row_is_read(cache, expected):
    """Reads all rows as a worker does, and returns whether that found damage."""
    is_found = False
    for for_eval, rows in zip((False, True), expected, strict=False):
        for number, row in enumerate(rows):
            try:
                found = PackedDataset(cache, for_eval=for_eval)[number]
                assert [field.tolist() for field in found] == row
            except DamagedCache:
                is_found = True
    return is_found


@pytest.mark.parametrize("damage", DAMAGES)
def test_any_damage_to_a_small_cache_is_repaired_at_the_start(new_run, damage):
    run = new_run({"data.eval_fraction": 0.2})
    (cache := run.start()).joinpath("notes.txt").write_text("the user's own")
    intact = contents(cache)
    for name in FILES:
        DAMAGES[damage](cache / name)
        assert contents(run.start()) == intact
        assert f"The token cache's file {cache}" in run.display.text


def test_a_cache_that_was_copied_over_another_is_repaired(new_run):
    other, run = new_run({"data.seq_len": 64}).start(), new_run()
    intact = contents(cache := run.start())
    for names in (["tokens", "tokens.blocks"], FILES):
        for name in names:
            shutil.copy(other / name, cache)
        assert contents(run.start()) == intact


@pytest.mark.parametrize("name", [name for name in FILES if not name.startswith(DOCUMENT_ENDS)])
def test_a_reader_finds_any_damage_and_the_driver_repairs_it(new_run, as_if_large, name):
    run = new_run({"data.eval_fraction": 0.2})
    intact = contents(cache := run.start())
    expected = rows_in(cache), rows_in(cache, for_eval=True)
    overwrite_middle(cache / name)
    assert assert_no_wrong_row_is_read(cache, expected)
    spec = run.repair()
    assert spec.tokens == spec.eval_tokens == cache and contents(cache) == intact


def test_the_start_checks_only_the_sizes_of_a_large_cache(new_run, as_if_large):
    run = new_run()
    intact = contents(cache := run.start())
    overwrite_middle(cache / "tokens")
    assert contents(run.start()) != intact
    DAMAGES["truncated"](cache / "tokens")
    assert contents(run.start()) == intact


def test_a_file_that_shrinks_under_a_reader_is_reported(new_run):
    sequences = PackedDataset(cache := new_run().start())
    (cache / "tokens").write_bytes(b"")
    with pytest.raises(DamagedCache, match="tokens has been truncated"):
        sequences[0]


def test_removed_caches_are_built_again_unless_their_data_has_changed(new_run, read):
    held_out = read.save([{"text": "held out"}], "held_out.jsonl")
    run = new_run({"data.eval_path": held_out})
    root = run.start().parent
    intact = list(map(contents, run.tokens))
    shutil.rmtree(root)
    spec = run.repair()
    assert [contents(spec.tokens), contents(spec.eval_tokens)] == intact
    for path, message in [
        (held_out, r"data\.eval_path have changed"),
        (run.config.data.path, "has changed since the run"),
    ]:
        shutil.rmtree(root)
        read.save([{"text": "something else"}], path)
        with pytest.raises(UserError, match=message):
            run.repair()
    Path(run.config.data.path).unlink()
    with pytest.raises(UserError, match=r"rows\.jsonl does not exist"):
        run.repair()


def test_a_rebuild_that_gives_other_tokens_is_refused(new_run):
    run = new_run()
    shutil.rmtree(run.start())
    run.model.tokenizer = OtherTokens()
    with pytest.raises(UserError, match="no longer give the tokens that the run began with"):
        run.start()


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("damage", DAMAGES)
def test_damage_to_a_large_old_cache_is_never_read(new_run, as_if_large, version, damage):
    run = new_run({"data.eval_fraction": 0.2} if version == 2 else {})
    intact = contents(old := run.begin_under(version))
    assert run.start() == old
    expected = [rows_in(old, for_eval) for for_eval in (False, True)[:version]]
    for name in intact:
        DAMAGES[damage](old / name)
        if (cache := run.start()) == old:
            assert assert_no_wrong_row_is_read(old, expected), name
            cache = run.repair().tokens
        assert cache.name == f"{old.name}-3" and rows_in(cache) == expected[0], name
        shutil.rmtree(cache)
        run.folder.metadata.pop("tokens_checksum")
        (old / name).write_bytes(intact[name])


def test_a_small_old_cache_is_replaced_so_that_one_wrong_byte_is_not_trained_on(new_run):
    run = new_run({"data.eval_fraction": 0.2})
    expected = rows_in(old := run.begin_under(2))
    with (old / "tokens").open("r+b") as file:
        file.seek(800)
        file.write(b"\1")
    assert rows_in(old) != expected == rows_in(run.start())


def test_an_old_cache_is_kept_if_a_rebuild_gives_other_tokens(new_run):
    run = new_run({"data.eval_fraction": 0.2})
    old = run.begin_under(2)
    run.model.tokenizer = OtherTokens()
    assert run.start() == run.start() == old
    overwrite_middle(old / "tokens")
    with pytest.raises(UserError, match="no longer give the tokens that the run began with"):
        run.start()


def test_an_old_run_keeps_the_version_of_its_eval_cache_until_it_names_other_files(new_run, read):
    first, second = (read.save([{"text": name}], f"{name}.jsonl") for name in ("one", "two"))
    run = new_run({"data.eval_path": first, "data.eval_fraction": None})
    run.begin_under(1)
    versions = []
    for path in (first, first, second, second):
        run.config = with_overrides(run.config, {"data.eval_path": path})
        run.start()
        versions.append([CacheFiles(cache).metadata["version"] for cache in run.tokens])
    assert versions == [[1, 2], [1, 2], [1, 3], [1, 3]]
