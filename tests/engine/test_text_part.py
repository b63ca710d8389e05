"""A multimodal model trains as the whole model would on text, and its export keeps the rest."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from orchestrator.commands.export import how_to_load
from orchestrator.data.sequences import PackedDataset
from orchestrator.model.export import write_adapter
from strategies import UserError
from tests.support.model_folders import (
    edit_fields,
    edit_tensors,
    export_untrained,
    fields_of,
    found,
    save_tokenizer,
    tensors_of,
)
from tests.support.reference import (
    assert_matches,
    assert_same_curve,
    assert_same_weights,
    single_process,
)
from tests.support.runs import VOCABULARY, Run, layout, random_rows

SIZES = {"hidden_size": 32, "intermediate_size": 24, "num_attention_heads": 4}
TEXT = SIZES | {"vocab_size": VOCABULARY, "num_hidden_layers": 2, "num_key_value_heads": 2}
TEXT |= {"head_dim": 8, "pad_token_id": None}
MROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
VISION = SIZES | {"num_hidden_layers": 1, "image_size": 8, "patch_size": 4}
QWEN_VISION = {"hidden_size": 16, "intermediate_size": 8, "depth": 1, "num_heads": 2}
QWEN_VISION |= {"out_hidden_size": 32, "patch_size": 2, "num_position_embeddings": 4}
QWEN = {"text_config": TEXT | {"rope_parameters": MROPE}, "vision_config": QWEN_VISION}
FAMILIES = {
    "mistral3": {"text_config": TEXT, "vision_config": VISION | {"head_dim": 8}},
    "qwen2_5_vl": QWEN,
    "qwen3_vl": QWEN,
    "llava": {"text_config": TEXT, "vision_config": VISION},
    "idefics3": {"text_config": TEXT, "vision_config": VISION},
    "gemma3": {"text_config": TEXT, "vision_config": VISION, "mm_tokens_per_image": 4},
}


def save_multimodal(folder, family):
    torch.manual_seed(0)
    fields = {name: dict(v) if isinstance(v, dict) else v for name, v in FAMILIES[family].items()}
    model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(family, **fields))
    for parameter in model.parameters():
        parameter.data.add_(torch.randn_like(parameter) * 0.05)
    model.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text('{"do_resize": false}')
    return save_tokenizer(folder)


def load(folder):
    model, info = AutoModelForImageTextToText.from_pretrained(folder, output_loading_info=True)
    assert not any(info.values()), info
    return model


def test_packed_rows_keep_their_multimodal_positions_under_cp_and_pp(tmp_path):
    source, rows = save_multimodal(tmp_path / "source", "qwen2_5_vl"), random_rows([9, 15, 11, 13])
    keys = {"data.pack": True, "train.global_batch": 2, "train.kernels": "reference"}
    run = Run.create(tmp_path / "run", source, rows, keys)
    assert len(PackedDataset(run.spec.tokens)) == 2
    assert run.model.parity.unsupported_reason("packing") is None
    assert_matches(run, layout(2, cp=2, pp=2), single_process(load(source), rows))


def test_adapters_under_tp_and_pp_leave_the_vision_tower_alone(tmp_path):
    peft = pytest.importorskip("peft")
    source, rows = save_multimodal(tmp_path / "source", "idefics3"), random_rows()
    run = Run.create(tmp_path / "run", source, rows, {"lora.rank": 2, "train.steps": 4})
    metrics = run.train(layout(2, tp=2, pp=2))
    (folder := tmp_path / "adapter").mkdir()
    saved = run.spec.initial_weights, run.spec.checkpoint_dir.latest(), run.spec.config
    write_adapter(run.model, *saved, folder, for_chat=False)
    model = peft.PeftModel.from_pretrained(load(source), folder, is_trainable=True)
    assert {"text_model" in name for name, p in model.named_parameters() if p.requires_grad} == {
        True
    }
    assert_same_curve(metrics[:1], single_process(load(source), rows, 1)[0], keys=["loss"])
    merged = model.merge_and_unload().state_dict()
    assert_same_weights(run.weights(), merged)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_export_has_the_other_parts_bit_for_bit(tmp_path, family):
    source = save_multimodal(tmp_path / "source", family)
    keys = {"model.new_tokens": "<think>", "model.config": {"max_position_embeddings": 99}}
    (tmp_path / "run").mkdir()
    out = export_untrained(tmp_path / "run/model", source, keys, precision="bf16")
    before, after = tensors_of(source), tensors_of(out)
    assert before.keys() == after.keys()
    for name, tensor in before.items():
        is_other = any(word in name for word in ("vis", "projector", "connector"))
        expected = tensor if is_other else tensor.bfloat16()
        torch.testing.assert_close(after[name][: len(tensor)], expected, atol=0, rtol=0)
    text = (model := load(out)).config.text_config
    assert (text.vocab_size, text.max_position_embeddings) == (VOCABULARY + 1, 99)
    assert fields_of(out, "preprocessor_config.json") == {"do_resize": False}
    assert f"{type(model).__name__}.from_pretrained" in how_to_load(found(source)[0], out.parent)


def test_a_config_with_the_text_fields_at_its_top_is_changed_there(tmp_path):
    """The published Qwen2.5-VL has this form."""
    source = save_multimodal(tmp_path / "source", "qwen2_5_vl")
    scaling = {"type": "mrope", "mrope_section": [2, 1, 1]}
    edit_fields(source, without=["text_config"], **TEXT, rope_theta=100.0, rope_scaling=scaling)
    keys = {"model.new_tokens": "<think>", "model.config": {"text_config": {"rope_theta": 500}}}
    fields = fields_of(out := export_untrained(tmp_path / "out", source, keys))
    assert (fields["rope_theta"], fields["vocab_size"]) == (500, VOCABULARY + 1)
    assert fields["rope_scaling"].items() >= scaling.items()
    assert load(out).config.text_config.rope_parameters["rope_theta"] == 500


def test_a_head_that_only_the_text_config_unties_stays_untied(tmp_path):
    """Version 4 saved Mistral 3 in this form, and the default of version 5 is a tied head."""
    source = save_multimodal(tmp_path / "source", "mistral3")
    edit_fields(source, without=["tie_word_embeddings"])
    edit_tensors(source, {"language_model.lm_head.weight": torch.ones(VOCABULARY, 32)})
    out = export_untrained(tmp_path / "out", source)
    torch.testing.assert_close(tensors_of(out), tensors_of(source), atol=0, rtol=0)
    assert fields_of(out)["tie_word_embeddings"] is False


def test_it_needs_the_weights_of_the_other_parts(tmp_path):
    source = save_multimodal(tmp_path / "source", "llava")
    with pytest.raises(UserError, match="vision_config cannot be changed"):
        found(source, {"model.config": {"vision_config": {"patch_size": 2}}})
    with pytest.raises(UserError, match="the export copies all but the text part"):
        export_untrained(tmp_path / "out", source, before=(source / "model.safetensors").unlink)
    with pytest.raises(UserError, match="has no weights"):
        found(source)
