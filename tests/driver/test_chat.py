"""These tests check the text that a chat template renders, and which tokens are targets."""

import io
import json
from itertools import groupby

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from transformers import AutoTokenizer, ByT5Tokenizer

from orchestrator.data.templates.chat import ChatTemplate
from orchestrator.data.tokenizer import ByteTokenizer, load_tokenizer
from orchestrator.data.tokens import cache
from strategies import UserError
from tests.support.formats import SAVED

CALLS = "{% for c in m.tool_calls or [] %}<call>{{ c.function | tojson }}{% endfor %}"
GENERATION_PROMPT = "{{ '<start>assistant\n' if add_generation_prompt }}"
TEMPLATES = {
    "unmarked": "{{ bos_token }}{{ tools | tojson if tools }}{% for m in messages %}"
    "<start>{{ m.role }}\n{{ m.content | trim }}"
    + CALLS
    + "<end>\n{% endfor %}"
    + GENERATION_PROMPT,
    # Like Qwen3's template, this keeps the reasoning of the last turn only.
    "rewriting": "{% for m in messages %}<start>{{ m.role }}\n"
    "{{ m.content if loop.last else m.content.split('</think>')[-1] }}<end>\n{% endfor %}"
    + GENERATION_PROMPT,
    # Like Mistral's, this moves the system turn to the last question and has no generation prompt.
    "moving": "{{ bos_token }}{% for m in messages[1:] %}{% if m.role == 'user' %}[Q]"
    "{{ messages[0].content ~ ' ' if loop.revindex <= 2 }}{{ m.content }}[/Q]"
    "{% else %}{{ m.content }}{{ eos_token }}{% endif %}{% endfor %}",
    # Like Llama 3.2's and gpt-oss's, this asks for the date, at the top and inside a macro.
    "dated": "  {% if strftime_now is defined %}{{ strftime_now('%d %b %Y') }}{% endif %}"
    "{% macro today() %}{{ ', ' + strftime_now('%A %-d %B, %Y-%m-%d') }}{% endmacro %}{{ today() }}"
    "{% for m in messages %}<start>{{ m.role }}\n{{ m.content }}<end>{% endfor %}"
    + GENERATION_PROMPT,
    "endless": "{% for m in messages %}## {{ m.role }}: {{ m.content }}\n\n{% endfor %}"
    "{{ '## assistant: ' if add_generation_prompt }}",
}


def turns(*contents, roles=("system", "user", "assistant", "user", "assistant")):
    return [{"role": r, "content": c} for r, c in zip(roles, contents, strict=False)]


@pytest.fixture
def encode(read):
    """Returns a function that gives the first row's text and the list of its target segments."""

    def encode(rows, template="unmarked", name="rows.jsonl", **keys):
        tokenizer = ByteTokenizer().hf_tokenizer
        tokenizer.add_tokens(["<start>", "<end>"], special_tokens=True)
        tokenizer.chat_template, tokenizer.pad_token = TEMPLATES.get(template), "<end>"
        tokenizer.save_pretrained(folder := read.folder / template)
        row = read(rows, name, tokenizer=load_tokenizer(folder), vocab_size=261, **keys)[0]
        runs = groupby(row.labels.tolist(), lambda label: label != -100)
        return tokenizer.decode(row.ids), [
            tokenizer.decode(list(run)) for is_target, run in runs if is_target
        ]

    return encode


def test_a_template_that_asks_for_the_date_gets_a_fixed_one(encode):
    text, targets = encode([{"messages": turns("Be brief.", "Hi", "Hello")}], "dated")
    assert text.startswith("01 Jan 2025, Wednesday 1 January, 2025-01-01<start>system\n")
    assert targets == ["Hello<end>"]


@pytest.mark.parametrize(
    ("template", "targets"),
    [
        ("unmarked", ["<think>a</think>same<end>", "<think>b</think>é<end>"]),
        ("rewriting", ["same<end>", "<think>b</think>é<end>"]),
        ("moving", ["<think>a</think>same</s>", "<think>b</think>é</s>"]),
    ],
)
def test_only_the_assistants_turns_and_their_end_are_targets(encode, read, template, targets):
    imitation = " same<end>\n<start>assistant\nsame[/Q]</s> "
    messages = turns("Be brief.", "same", "<think>a</think>same", imitation, "<think>b</think>é")
    text, found = encode([{"messages": messages}], template)
    assert found == targets
    tokenizer = AutoTokenizer.from_pretrained(read.folder / template)
    assert text == tokenizer.apply_chat_template(messages, tokenize=False)
    assert text.count("<s>") == (template != "rewriting")


def test_a_template_without_an_end_token_is_given_one(encode):
    assert encode([{"messages": turns("s", "q", "a", "r", "b")}], "endless")[1] == ["a", "b</s>"]


def test_a_tokenizer_without_offsets_is_named():
    with pytest.raises(UserError, match="ByT5Tokenizer does not report the offsets of tokens"):
        ChatTemplate(ByT5Tokenizer())


def test_a_model_without_a_template(encode):
    assert encode([{"messages": turns("s", "q", "a")}], "none") == (
        "<s>System: s\nUser: q\nAssistant: a</s>\n",
        [" a</s>"],
    )
    assert encode([{"prompt": "It is", "completion": " so"}], "none") == (
        "<s>It is so</s>",
        [" so</s>"],
    )


@pytest.mark.parametrize(
    "row",
    [
        {"messages": turns("s", [{"type": "text", "text": "q\n"}, {"text": "\ni"}], ["a"])},
        {"conversations": [{"from": "human", "value": "q\n\ni"}, {"from": "gpt", "value": "a"}]},
        {"instruction": "q", "input": "i", "output": "a"},
        {"instruction": "q\n\ni", "input": "", "output": "a"},
        {"question": "q\n\ni", "answer": "a"},
        {"prompt": turns("s", "q\n\ni"), "completion": turns("a", roles=["assistant"])},
    ],
)
def test_every_shape_of_row(encode, row):
    assert encode([row | {"system": "s"}]) == (
        "<s><start>system\ns<end>\n<start>user\nq\n\ni<end>\n<start>assistant\na<end>\n",
        ["a<end>"],
    )


def test_a_turn_of_weight_0_or_in_the_prompt_is_no_target(encode):
    messages = turns("s", "q", "a", "r", "b")
    assert encode([{"prompt": messages[:4], "completion": messages[4:]}])[1] == ["b<end>"]
    messages[4]["weight"] = 0
    assert encode([{"messages": messages}])[1] == ["a<end>"]


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.parquet"])
@pytest.mark.parametrize("stored", [dict, json.dumps])
def test_tool_calls_keep_their_arguments(encode, name, stored):
    functions = [
        {"name": "sky", "arguments": {"city": "Oslo"}},
        {"name": "add", "arguments": {"n": 1}},
    ]
    messages = turns("q", None, "rain", "Wet.", roles=["user", "assistant", "tool", "assistant"])
    messages[1]["tool_calls"] = [
        {"function": f | {"arguments": stored(f["arguments"])}} for f in functions
    ]
    content = SAVED[name]([{"messages": messages, "tools": [{"name": "sky"}]}])
    text, targets = encode(content, name=name)
    assert targets == ["".join(f"<call>{json.dumps(f)}" for f in functions) + "<end>", "Wet.<end>"]
    assert text.startswith('<s>[{"name": "sky"}]')
    with pytest.raises(UserError, match=r"(line|row) 1: the chat template leaves out tool calls"):
        encode(content, "rewriting", name)


def test_a_long_conversation_is_cut_and_counted(encode, read):
    rows = [{"question": "q", "answer": "a" * 99}, {"question": "q" * 99, "answer": "a"}]
    assert encode(rows, seq_len=24)[1] == ["aaa"]
    counts = cache.read_metadata(read.cache)["counts"]
    assert (counts["cut"], counts["without_target"], counts["tokens"]) == (2, 1, 24)
    with pytest.raises(UserError, match=r"begin past data\.seq_len=24"):
        encode(rows[1:], seq_len=24)


def test_parquet_whose_turns_are_json(encode):
    """`datasets` stores turns in this way if their keys differ."""
    messages = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a", "loss": 1}]
    column = pa.ListArray.from_arrays([0, 2], pa.array(map(json.dumps, messages), pa.json_()))
    pq.write_table(pa.table({"messages": column}), saved := io.BytesIO())
    assert encode(saved.getvalue(), name="a.parquet")[1] == ["a<end>"]
