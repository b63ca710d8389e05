"""These tests cover tokenising with a model's tokenizer, and how a run finds its token cache."""

import json
import signal

import pytest

from orchestrator import export, load_config, prepare
from orchestrator.commands.setup.train_spec import build_spec
from orchestrator.config.values import with_overrides
from orchestrator.data.files import formats
from orchestrator.data.sequences import PackedDataset
from orchestrator.data.tokenizer import ByteTokenizer, load_tokenizer
from orchestrator.data.tokens import builder, cache
from orchestrator.data.tokens.partial import PartialCache
from orchestrator.model.loading import find_model
from orchestrator.record.folder import RunFolder
from strategies import UserError
from tests.support.data import ids_of, texts_of


def test_a_tokenizer_saved_with_truncation_and_padding_does_neither(read, tmp_path):
    tokenizer = ByteTokenizer().hf_tokenizer
    tokenizer("a", truncation=True, padding="max_length", max_length=4)
    tokenizer.save_pretrained(tmp_path / "model")
    assert json.loads((tmp_path / "model/tokenizer.json").read_bytes())["truncation"]
    texts = ["the first", "a", "and </s> the last"]
    found = read([{"text": text} for text in texts], tokenizer=load_tokenizer(tmp_path / "model"))
    assert ids_of(found) == [[256, *text.encode(), 257] for text in texts]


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


def test_epochs_round_up_to_whole_steps(run):
    length = {"train.steps": None, "train.epochs": 2, "train.global_batch": 4}
    assert (
        build_spec(with_overrides(run.spec.config, length), run.model, RunFolder(run.folder)).steps
        == 6
    )


def test_a_file_that_changed_under_a_run_is_noticed(run):
    folder = RunFolder(run.folder)
    folder.begin(build_spec(run.spec.config, run.model, folder).config)
    with (run.folder / "rows.jsonl").open("a") as file:
        file.write('{"input_ids": [1, 2]}')
    with pytest.raises(UserError, match="has changed since the run"):
        build_spec(run.spec.config, run.model, RunFolder(run.folder))


@pytest.mark.parametrize("from_a_model", [False, True])
def test_a_text_file_in_chunks_gives_the_tokens_of_the_whole(read, monkeypatch, from_a_model):
    ByteTokenizer().save(read.folder / "model")
    tokenizer = load_tokenizer(read.folder / "model" if from_a_model else None)
    monkeypatch.setattr(formats, "BATCH_CHARACTERS", 40)
    text = "".join(f"line {n} é\n" for n in range(30))
    assert ids_of(read(text, "a.txt", tokenizer=tokenizer)) == [[256, *text.encode(), 257]]


def test_what_prepare_has_built_is_found_by_a_run(read, monkeypatch, capsys):
    monkeypatch.chdir(read.folder)
    rows = [{"question": "2+2?", "answer": 4, "id": 1}, {"question": "?" * 99, "answer": "a"}]
    read.save([*rows, {"question": "\x1b[2J", "answer": None}], "a.jsonl")
    config = load_config(["data.path=a.jsonl", "data.seq_len=32"])
    tokens = prepare(config)
    output = capsys.readouterr().out
    assert "Of 3 rows, 1 cut at data.seq_len and 2 without a target" in output
    assert "Columns not used: id (1 row)" in output
    assert "<s>2+2?\\n⟦4</s>⟧" in output
    monkeypatch.setattr(cache.TokenCacheSpec, "build", None)
    assert (
        build_spec(config, find_model(config.model), RunFolder(read.folder / "r")).tokens == tokens
    )
    with pytest.raises(UserError, match="is not a run"):
        export(load_config(["run.dir=runs"]))


def test_sigterm_in_prepare_leaves_nothing_hidden_and_the_next_one_continues(read, monkeypatch):
    monkeypatch.chdir(read.folder)
    monkeypatch.setattr(formats, "BATCH_CHARACTERS", 100)
    monkeypatch.setattr(builder, "SAVE_SECONDS", 0)
    texts = [f"row {n}" for n in range(100)]
    path = read.save([{"text": text} for text in texts], "a.jsonl")
    config = load_config([f"data.path={path}", "data.pack=false"])
    save = PartialCache.save

    def save_and_terminate(partial, state):
        save(partial, state)
        assert signal.getsignal(signal.SIGTERM) != signal.SIG_DFL
        signal.raise_signal(signal.SIGTERM)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):
        patch.setattr(PartialCache, "save", save_and_terminate)
        prepare(config)
    root = read.folder / "runs/tokens"
    assert [path.suffix for path in root.iterdir()] == [".partial"] and not list(root.rglob(".*"))
    spec = build_spec(config, find_model(config.model), RunFolder(read.folder / "r"))
    assert list(root.iterdir()) == [spec.tokens] and texts_of(PackedDataset(spec.tokens)) == texts


@pytest.mark.parametrize("weights", [None, "[1,1]"])
def test_prompts_that_are_longer_than_seq_len_are_named_as_the_cause(read, weights):
    long = read.save([{"question": "?" * 99, "answer": "a"}] * 3, "long.jsonl")
    short = read.save([{"question": "2+2?", "answer": "4"}], "short.jsonl")
    paths = [f"data.path=[{short},{long}]", f"data.weights={weights}"] if weights else []
    keys = [*(paths or [f"data.path={long}"]), "data.seq_len=64", f"data.cache_dir={read.folder}"]
    cause = rf"Nothing in {long} is a target.* The answers begin past data\.seq_len=64\. Increase"
    with pytest.raises(UserError, match=cause):
        prepare(load_config(keys))
