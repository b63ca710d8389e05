"""New tokens get rows that start at the mean, train as in a plain loop, and reach the export."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from orchestrator.config.schema import ModelConfig
from orchestrator.config.values import with_overrides
from orchestrator.data.records.rows import TextChunk
from orchestrator.model.loading import find_config, find_model
from orchestrator.model.notes import model_notes
from orchestrator.state.new_rows import new_token_ids
from strategies import UserError
from tests.support.model_folders import (
    edit_fields,
    export_untrained,
    fields_of,
    found,
    save_tokenizer,
    tensors_of,
)
from tests.support.reference import assert_matches, single_process
from tests.support.runs import VOCABULARY, Run, layout, random_rows, save_model

TOKENS = ["<|tool|>", "<think>", "</think>"]
KEYS, SIZE = {"model.new_tokens": TOKENS}, VOCABULARY + len(TOKENS)
TOKENIZER = "tokenizer_config.json"


def resized(folder, size, new):
    """Loads the model with `transformers`, and sets the rows `new` to the mean of earlier ones."""
    model = AutoModelForCausalLM.from_pretrained(folder)
    model.resize_token_embeddings(size, mean_resizing=False)
    for module in (model.get_input_embeddings(), model.get_output_embeddings()):
        for parameter in module.parameters():
            parameter.data[new] = parameter.data[: new[0]].mean(0)
    return model


@pytest.mark.parametrize(
    ("family", "is_tied", "fields"),
    [
        ("llama", True, {"pp": 2, "tp": 2}),
        ("phi", False, {"tp": 2, "dp": 2, "zero": 3}),  # Its head has a bias.
    ],
)
def test_grown_embeddings_train_as_in_a_plain_loop(tmp_path, family, is_tied, fields):
    source = save_model(tmp_path / "source", family, tie_word_embeddings=is_tied)
    rows = [*random_rows(vocabulary=SIZE)[1:], {"input_ids": [5, 259, 260, 7, 261, 259]}]
    reference = single_process(resized(source, SIZE, range(VOCABULARY, SIZE)), rows)
    assert_matches(Run.create(tmp_path / "run", source, rows, KEYS), layout(**fields), reference)


@pytest.mark.parametrize("stored", [VOCABULARY, VOCABULARY + 1, VOCABULARY + 9])
@pytest.mark.parametrize("key", ["model.new_tokens", "model.tokenizer"])
def test_spare_rows_are_used_first_and_start_at_the_mean_too(tmp_path, monkeypatch, key, stored):
    monkeypatch.setattr("orchestrator.state.pretrained.BLOCK_ROWS", 100)
    sizes = {"vocab_size": stored, "num_hidden_layers": 1, "tie_word_embeddings": False}
    source = save_tokenizer(save_model(tmp_path / "source", **sizes))
    larger = str(save_tokenizer(tmp_path / "larger", extra_special_tokens=TOKENS))
    keys = {key: TOKENS if key == "model.new_tokens" else larger}
    out = export_untrained(tmp_path / "out", source, keys)
    expected = resized(source, max(stored, SIZE), range(VOCABULARY, SIZE)).state_dict()
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(out).state_dict(), expected)
    assert "new_rows" not in fields_of(out)
    planned = find_config(found(source, keys)[0].model)
    assert (planned.vocab_size, new_token_ids(planned)) == (max(stored, SIZE), (259, 260, 261))


def test_an_earlier_run_with_a_larger_tokenizer_does_not_grow(tmp_path):
    source = save_model(tmp_path / "source", num_hidden_layers=1)
    keys = {
        "model.tokenizer": str(save_tokenizer(tmp_path / "larger", extra_special_tokens=TOKENS))
    }
    config, model, _ = found(source, keys)
    earlier = {"version": 1, "pretrained": True}
    assert find_model(config.model, earlier).config.vocab_size == VOCABULARY
    assert find_model(config.model, earlier | model.metadata).config.vocab_size == SIZE


@pytest.mark.parametrize("has_tokenizer", [True, False])
def test_the_export_splits_text_as_training_did(tmp_path, has_tokenizer):
    source = save_model(tmp_path / "source", num_hidden_layers=1)
    if has_tokenizer:
        edit_fields(save_tokenizer(source), TOKENIZER, without=["pad_token"])
        (source / "special_tokens_map.json").write_text('{"pad_token": "<pad>"}')
    text, ids = "a<think>b</think> <|tool|>", [256, 97, 260, 98, 261, 32, 259]
    assert found(source, KEYS)[1].tokenizer.encode([TextChunk(text, True, False)]) == [ids]
    out = export_untrained(tmp_path / "out", source, KEYS)
    tokenizer = AutoTokenizer.from_pretrained(out)
    assert tokenizer(text).input_ids == ids and len(tokenizer) == SIZE
    assert {*TOKENS, "<pad>"} <= {*tokenizer.all_special_tokens}
    assert fields_of(out, TOKENIZER)["tokenizer_class"] == "PreTrainedTokenizerFast"
    added = fields_of(out, "tokenizer.json")["added_tokens"]  # Some servers read only this file.
    assert [token["content"] for token in added] == ["<s>", "</s>", "<pad>", *TOKENS]


def test_a_token_that_exists_keeps_its_row_or_is_refused(tmp_path):
    source = save_tokenizer(save_model(tmp_path / "source", num_hidden_layers=1))
    keys = {"model.new_tokens": ["<pad>", "<think>"]}
    assert new_token_ids(found(source, keys)[1].config) == (258, 259)
    name, out = "model.embed_tokens.weight", export_untrained(tmp_path / "out", source, keys)
    assert tensors_of(out)[name][:-1].equal(tensors_of(source)[name])
    with pytest.raises(UserError, match="has <0x41>, which is an ordinary token"):
        found(source, {"model.new_tokens": "<0x41>"})
    with pytest.raises(UserError, match="needs a tokenizer"):
        found(save_model(tmp_path / "bare", num_hidden_layers=1, vocab_size=300), KEYS)


def test_a_plan_needs_no_template_file(tmp_path):
    source = save_tokenizer(save_model(tmp_path / "source", num_hidden_layers=1))
    settings = ModelConfig(
        path=str(source), new_tokens=tuple(TOKENS), chat_template=str(tmp_path / "gone.jinja")
    )
    assert find_config(settings).vocab_size == SIZE


def test_a_run_folder_as_the_model_is_pointed_to_its_export(tmp_path):
    export = save_model(tmp_path / "model", num_hidden_layers=1)
    with pytest.raises(UserError, match=f"Set model.path to {export}"):
        find_config(ModelConfig(path=str(tmp_path)))


def test_rows_from_a_checkpoint_are_not_said_to_start_at_the_mean(tmp_path):
    source = save_tokenizer(save_model(tmp_path / "source", num_hidden_layers=1))
    config, *rest = found(source, KEYS)
    loading = with_overrides(config, {"checkpoint.load": str(tmp_path)})
    fresh, loaded = (" ".join(model_notes(c, *rest, for_chat=False)) for c in (config, loading))
    assert "start at the mean" in fresh
    assert "start at the mean" not in loaded
