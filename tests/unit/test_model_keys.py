"""The keys that change a model take their values as users type them."""

import pytest

from orchestrator import UserError, load_config
from orchestrator.config.saved import SAVED_CONFIG, config_text, read_saved_config


def test_tokens_and_nested_fields_need_no_quotes_of_their_own():
    tokens = "model.new_tokens=[<|tool|>, </think>,[INST]]"
    fields = "model.config.rope_scaling.factor=4", "model.config.rope_theta=1e6"
    model = load_config(["model.path=org/name", tokens, *fields]).model
    assert model.added_tokens == ("<|tool|>", "</think>", "[INST]")
    assert model.config == {"rope_scaling": {"factor": 4}, "rope_theta": 1e6}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.new_tokens=[<a>,<b>,<a>]", "has <a> more than once"),
        ("model.new_tokens=['<a>',' ']", "blank"),
        ("model.new_tokens=<a>,<b>", "Write a list in brackets"),
        ("model.config.rope_theta=1e6", "use model.architecture"),
        ("model.chat_template={{ messages }}", "Save the template in a file"),
    ],
)
def test_a_mistake_is_named(override, message):
    with pytest.raises(UserError, match=message):
        load_config([override])


@pytest.mark.parametrize(
    ("typed", "prompts"),
    [
        ("[INST] Hi, you [/INST]", "[INST] Hi, you [/INST]"),
        ('"Hi" means what?', '"Hi" means what?'),
        ("[What's this?,Who?]", ("What's this?", "Who?")),
        ("[[INST] Hi,Who?]", ("[INST] Hi", "Who?")),
        ('["Hi, [you] there",Who?]', ("Hi, [you] there", "Who?")),
        (r"echo \${HOME}", "echo ${HOME}"),
    ],
)
def test_a_prompt_is_taken_as_it_was_typed(typed, prompts):
    assert load_config([f"log.samples={typed}"]).log.samples == prompts


def test_a_prompt_that_looks_like_an_interpolation_gets_its_escape():
    with pytest.raises(UserError, match=r"write \\\$\{"):
        load_config(["log.samples=echo ${HOME}"])


def test_tokens_in_any_script_are_shown_as_they_were_typed():
    with pytest.raises(UserError, match="<思考>"):
        load_config({"model.new_tokens": ["<思考>", 1]})


def test_tokens_and_prompts_that_look_like_secrets_are_saved_exactly(tmp_path):
    texts = ("<http://a.b/c?d=e>", "u:p@h:1", "${x}")
    keys = {"model.path": "org/name", "model.new_tokens": texts, "log.samples": texts}
    (tmp_path / SAVED_CONFIG).write_text(config_text(load_config(keys)))
    saved = read_saved_config(tmp_path)
    assert saved.model.new_tokens == saved.log.samples == texts
