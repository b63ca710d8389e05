"""`model.chat_template` takes the place of the tokenizer's template, in training and the export."""

import json

import pytest
from transformers import AutoTokenizer, GenerationConfig

from orchestrator.data.sequences import PackedDataset
from orchestrator.model.loading import find_model
from orchestrator.model.notes import model_notes
from strategies import UserError
from tests.support.model_folders import edit_fields, export_untrained, found, save_tokenizer
from tests.support.runs import Run, save_model

TEMPLATE = (
    "{% for m in messages %}\n<|turn|>{{ m.role }}é\n{{ m.content }}<|end|>{% endfor %}"
    "{{ '<|turn|>assistanté\n' if add_generation_prompt }}"
)
TOKENS, END = ["<|turn|>", "<|end|>"], 260
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yo"}]
IDS = [259, *"useré\nHi".encode(), END, 259, *"assistanté\nYo".encode(), END]
NAMED = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": TEMPLATE}]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Returns a model that has a template of its own in every place that may hold one."""
    folder = save_tokenizer(save_model(tmp_path_factory.mktemp("source"), num_hidden_layers=1))
    (folder / "additional_chat_templates").mkdir()
    for name in ("chat_template.jinja", "additional_chat_templates/rag.jinja"):
        (folder / name).write_text("old")
    (folder / "chat_template.json").write_text('{"chat_template": "old"}')
    edit_fields(folder, "tokenizer_config.json", chat_template="old")
    return folder


def keys_for(folder, text=TEMPLATE, tokens=TOKENS):
    (file := folder / "template.jinja").write_text(text, encoding="utf-8")
    return {"model.chat_template": str(file), "model.new_tokens": tokens}


def test_training_and_the_export_use_it_and_stop_at_its_end_token(tmp_path, source):
    keys = keys_for(tmp_path)
    run = Run.create(tmp_path / "run", source, [{"messages": CHAT}], keys | {"data.seq_len": 64})
    (row,) = PackedDataset(run.spec.tokens).batch(1, 1, 0)
    assert (list(row.ids), row.targets) == (IDS, 3)
    out = export_untrained(tmp_path / "out", source, keys, for_chat=True)
    assert AutoTokenizer.from_pretrained(out).apply_chat_template(CHAT)["input_ids"] == IDS
    assert END in GenerationConfig.from_pretrained(out).eos_token_id
    files = [*out.rglob("*.jinja"), *out.glob("*_*.json")]
    assert not [file for file in files if file.read_text() == "old" or '"old"' in file.read_text()]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("windows.jinja", TEMPLATE.replace("\n", "\r\n").encode("utf-8-sig")),
        ("powershell.txt", TEMPLATE.encode("utf-16")),
        ("quoted.jinja", json.dumps(TEMPLATE).encode()),
        ("tokenizer_config.json", json.dumps({"chat_template": TEMPLATE}).encode("utf-8-sig")),
        ("folder/chat_template.jinja", TEMPLATE.encode()),
        ("folder/tokenizer_config.json", json.dumps({"chat_template": NAMED}).encode()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_it_is_read_as_people_save_it(tmp_path, source, name, content):
    (tmp_path / "folder").mkdir()
    (tmp_path / name).write_bytes(content)
    keys = {"model.chat_template": str(tmp_path / name.split("/")[0]), "model.new_tokens": TOKENS}
    assert found(source, keys)[1].tokenizer.hf_tokenizer.get_chat_template() == TEMPLATE


def test_control_tokens_that_the_tokenizer_lacks_are_named(tmp_path, source):
    with pytest.raises(UserError, match=r"ends a turn with <\|end\|>.*model.new_tokens") as refusal:
        found(source, keys_for(tmp_path, tokens=None))
    assert "'model.new_tokens=[<|turn|>,<|end|>]'" in str(refusal.value)
    notes = " ".join(
        model_notes(*found(source, keys_for(tmp_path, tokens="<|end|>")), for_chat=True)
    )
    assert "writes <|turn|>, which" in notes and "model.new_tokens=[<|end|>,<|turn|>]" in notes


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n{% for m in messages %}{{ m.content }", "in line 2, unexpected"),
        ("{{ messages.__class__.__mro__ }}" + TEMPLATE, "unsafe"),
        ("chatml", "leaves out the text of the turns"),
        (" \n", "has no chat template"),
    ],
)
def test_a_template_that_cannot_work_is_refused(tmp_path, source, text, message):
    with pytest.raises(UserError, match=message):
        found(source, keys_for(tmp_path, text))


def test_a_resume_refuses_a_changed_file_and_does_without_a_missing_one(tmp_path, source):
    config, model, _ = found(source, keys_for(tmp_path))
    keys_for(tmp_path, TEMPLATE + "!")
    with pytest.raises(UserError, match="has changed since the run began"):
        find_model(config.model, model.metadata)
    (tmp_path / "template.jinja").unlink()
    assert find_model(config.model, model.metadata).tokenizer.chat_template == TEMPLATE
    with pytest.raises(UserError, match=r"template\.jinja does not exist"):
        find_model(config.model)
