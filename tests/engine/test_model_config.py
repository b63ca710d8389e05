"""`model.config` gives the model that an edited config.json would, in training and the export."""

import shutil

import pytest
from transformers import AutoConfig, AutoModelForCausalLM

from orchestrator.model.loading import find_config
from strategies import UserError
from tests.support.model_folders import edit_fields, export_untrained, fields_of, found
from tests.support.reference import assert_matches, single_process
from tests.support.runs import Run, layout, random_rows, save_model

LINEAR = {"rope_type": "linear", "factor": 2.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Returns a Llama's folder in the form that `transformers` 4 writes."""
    folder = save_model(tmp_path_factory.mktemp("source"), num_hidden_layers=2)
    edit_fields(folder, without=["rope_parameters"], rope_theta=500.0, rope_scaling=LINEAR)
    return folder


def test_training_uses_the_changes_and_an_untied_head_starts_as_a_copy(tmp_path, source):
    changes = {"rope_scaling": YARN, "rms_norm_eps": 0.01, "tie_word_embeddings": False}
    edit_fields(edited := shutil.copytree(source, tmp_path / "edited"), **changes)
    model = AutoModelForCausalLM.from_pretrained(edited)
    model.lm_head.weight.data = model.model.embed_tokens.weight.data.clone()
    run = Run.create(tmp_path / "run", source, random_rows(), {"model.config": changes})
    assert_matches(run, layout(2), single_process(model, random_rows()))


@pytest.mark.parametrize(
    ("changes", "theta", "scaling"),
    [
        ({"rope_theta": 700}, 700, LINEAR),
        ({"rope_parameters": {"rope_theta": 700, "factor": 3}}, 700, LINEAR | {"factor": 3}),
        ({"rope_parameters": YARN}, 500, YARN),
        (
            {"rope_scaling": {"type": "dynamic", "factor": 2}},
            500,
            LINEAR | {"rope_type": "dynamic"},
        ),
        ({"rope_scaling": None}, 500, None),
    ],
)
def test_rope_in_either_spelling_reaches_both_versions(tmp_path, source, changes, theta, scaling):
    out = export_untrained(tmp_path / "out", source, keys := {"model.config": changes})
    assert (fields_of(out)["rope_theta"], fields_of(out)["rope_scaling"]) == (theta, scaling)
    expected = (scaling or {"rope_type": "default"}) | {"rope_theta": theta}
    assert AutoConfig.from_pretrained(out).rope_parameters == expected
    assert find_config(found(source, keys)[0].model).rope_parameters == expected


def test_the_older_spelling_changes_only_the_layers_with_full_attention(tmp_path):
    source = save_model(tmp_path / "source", "gemma3_text", num_hidden_layers=2)
    keys = {"model.config": {"rope_scaling": LINEAR, "rope_local_base_freq": 50}}
    out = export_untrained(tmp_path / "out", source, keys)
    assert AutoConfig.from_pretrained(out).rope_parameters == {
        "full_attention": LINEAR | {"rope_theta": 1e6},
        "sliding_attention": {"rope_type": "default", "rope_theta": 50},
    }
    assert (fields_of(out)["rope_scaling"], fields_of(out)["rope_local_base_freq"]) == (LINEAR, 50)


def test_a_field_may_have_its_common_name_and_a_whole_number(tmp_path):
    source = save_model(tmp_path / "source", "gpt2", num_hidden_layers=1, resid_pdrop=0.1)
    assert found(source, {"model.config": {"resid_pdrop": 0}})[1].config.resid_pdrop == 0
    with pytest.raises(UserError, match=r"no longer fits its weights.*wpe.*\(128, 32\)"):
        found(source, {"model.config": {"max_position_embeddings": 128}})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"max_position_embedding": 9}, r"no field max_position_embedding\. Did you mean max_pos"),
        ({"rope_scalng": {}}, "Did you mean rope_scaling"),
        ({"rope_scaling": {"facter": 2}}, "Did you mean factor"),
        ({"rope_scaling": {"type": "yam"}}, "Choose from: default, .*yarn"),
        ({"rope_scaling": {"type": "default", "factor": 2}}, "no effect without a type"),
        ({"rope_scaling": {"type": "llama3"}}, "not valid for a llama.*low_freq_factor"),
        ({"rope_scaling": 4}, "holds fields"),
        ({"rope_scaling": {}, "rope_parameters": {}}, "Set only one"),
        ({"rope_theta": "big"}, "must be above 0"),
        ({"max_position_embeddings": "long"}, "not valid for a llama.*max_position_embeddings"),
        ({"max_position_embeddings": -1}, "must not be negative"),
        ({"intermediate_size": 48}, r"model.config, the model no longer fits.*\(48, 32\)"),
        ({"num_hidden_layers": 1}, "no longer fits.*layers.1"),
        ({"num_hidden_layers": 3}, "no longer fits.*lack model.layers.2"),
        ({"vocab_size": 300}, "model.new_tokens"),
        ({"torch_dtype": "bfloat16"}, "train.precision"),
    ],
)
def test_a_change_that_cannot_work_is_refused(source, changes, message):
    with pytest.raises(UserError, match=message):
        found(source, {"model.config": changes})


def test_a_change_that_the_config_would_undo_is_refused(tmp_path):
    source = save_model(tmp_path / "source", "qwen2", use_sliding_window=False, num_hidden_layers=1)
    with pytest.raises(UserError, match="sliding_window=8 would have no effect"):
        found(source, {"model.config": {"sliding_window": 8}})
