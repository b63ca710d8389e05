"""Each field of a conversation is rendered, obeyed, counted or refused, under any template."""

import random
from collections import Counter

import pytest

from orchestrator.data.records import dropped
from orchestrator.data.templates import targets
from orchestrator.data.templates.rendering import Rendering
from strategies import UserError
from tests.support.conversations import FORMS, random_forms
from tests.support.template_judge import Judge, encode, targets_of, tokenizer_for
from tests.support.templates import QUIRKY

SIMPLE = (
    "{% for m in messages %}<|open|>{{ m.role }}\n{{ m.content | trim }}<|shut|>\n{% endfor %}"
    "{{ '<|open|>assistant\n' if add_generation_prompt }}"
)


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    templates = QUIRKY | {"simple": SIMPLE}
    return {name: tokenizer_for(t, tmp_path_factory.mktemp(name)) for name, t in templates.items()}


def chat(*turns, **columns):
    """Returns a row whose turns alternate. A turn is its content, or a dict of its fields."""
    messages = [
        {"role": ("user", "assistant")[n % 2]} | (t if isinstance(t, dict) else {"content": t})
        for n, t in enumerate(turns)
    ]
    return {"messages": messages, **columns}


def call(name="f", **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def read(tokenizer, row, **options):
    """Returns the row's text, its targets and the lines that report what was dropped."""
    encoded = encode(tokenizer, row, **options)
    text = tokenizer.hf_tokenizer.decode(encoded.tokens[:, 0])
    return text, targets_of(tokenizer, encoded), dropped.describe(encoded.counts)


@pytest.mark.parametrize("name", QUIRKY)
def test_turns_of_every_form(tokenizers, name):
    judge, draw = Judge(tokenizers[name]), random.Random(name)
    cases = [{form} for form in FORMS] + [random_forms(draw) for _ in range(40)]
    verdicts = Counter(judge.verdict(forms, seed) for seed, forms in enumerate(cases))
    assert set(verdicts) - {"refused"} == {"trained", "counted"}
    assert verdicts["refused"] < len(cases) / 2


@pytest.mark.parametrize(
    ("owner", "method", "fault", "form"),
    [
        (Rendering, "dropped", lambda self: set(), "text beside a call"),
        (Rendering, "dropped", lambda self: set(), "two calls"),
        (Rendering, "dropped", lambda self: {"tools"}, "tools"),
        (Rendering, "prompt_for", lambda *_: "", "plain"),
        (targets.Targets, "_stop", lambda self, *_: len(self.text) - 8, "plain"),
    ],
)
def test_the_judge_finds_a_fault(tokenizers, monkeypatch, owner, method, fault, form):
    monkeypatch.setattr(owner, method, fault)
    assert Judge(tokenizers["channels"]).verdict({form}).startswith("wrong")


@pytest.mark.parametrize(
    "flag",
    [
        *({"loss": False}, {"train": False}, {"loss_mask": 0}, {"training": "False"}),
        *({"weight": 0.0}, {"weight": "0"}, {"masked": True}, {"label": False}),
    ],
    ids=str,
)
def test_a_turn_that_is_flagged_is_no_target(tokenizers, flag):
    row = chat("q", {"content": "bad"} | flag, "r", {"content": "good", "weight": 1})
    text, found, lines = read(tokenizers["simple"], row)
    assert (found, lines) == (["good<|shut|>"], [])
    assert "bad" in text


def test_masks_within_a_turn_and_of_a_row(tokenizers):
    detail = [
        {"begin_offset": 0, "end_offset": 4, "train": False},
        {"begin_offset": 5, "end_offset": 8, "train": True},
    ]
    parts = [{"text": " bad ", "train": False}, {"text": "good"}, {"text": " bad", "weight": 0}]
    for answer in ({"content": " bad good bad", "train_detail": detail}, {"content": parts}):
        for name in ("simple", "strict"):
            end = tokenizers[name].template.end
            assert read(tokenizers[name], chat("q", answer))[1:] == (["good", end], [])
    row = chat("q", "a", "r", "b", loss_mask=[0, 0, 0, 1], mask="User")
    assert read(tokenizers["simple"], row)[1:] == (["b<|shut|>"], [])
    assert read(tokenizers["simple"], chat("q", "a", weight=0))[1] == []


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (chat("q", {"content": "a", "weight": 0.5}), "weight of turn 2 is 0.5"),
        (chat("q", {"content": "a", "mask": 1}), "opposite things"),
        (chat("q", {"content": "a", "train_detail": [{"train": True}]}), "train_detail of turn 2"),
        (chat("q", "a", loss_mask=[0, 0, 1]), "for each of the 2 turns"),
        (chat("q", "a", mask="Assistant"), "may only name the user"),
        (chat([{"type": "image_url", "text": None}], "a"), "a part of type image_url"),
        (chat("q", {"tool_calls": [call(), call()]}), "tool calls after the first of a turn"),
        (chat("q", "a", tools=[{"name": "f", "description": "\ud83d"}]), "surrogate"),
        (chat("q", "a", chat_template_kwargs=[1]), "chat_template_kwargs must be an object"),
    ],
)
def test_what_cannot_be_obeyed_is_refused(tokenizers, row, message):
    with pytest.raises(UserError, match=f"line 1: .*{message}"):
        encode(tokenizers["channels"], row)


def test_what_is_left_out_is_counted_by_name(tokenizers):
    row = chat(
        {"content": [{"type": "text", "value": "Hi", "cache_control": "x"}], "weight": 1},
        {"content": "<think>early</think>one", "mood": "glad"},
        "r",
        {"content": "two", "thinking": "late"},
        source="web",
        chat_template_kwargs={"enable_thinking": True, "chat_template": "{{ 1 }}"},
    )
    text, found, lines = read(tokenizers["reasoning"], row)
    assert text.startswith("<|open|>user\nHi<|shut|>")
    assert found == ["one<|shut|>", "late</think>two<|shut|>"]
    assert lines == [
        "Columns not used: source (1 row)",
        "Left out of the conversations: cache_control of a part (1 row), chat_template (1 row), "
        "mood (1 row), reasoning before </think> (1 row), weight of a user turn (1 row)",
    ]
    row = chat("q", {"content": "Let me see.", "tool_calls": [call(x="y")]})
    assert read(tokenizers["channels"], row)[1:] == (
        [' for f<|say|>{"x": "y"}<|run|>'],
        ["Left out of the conversations: content beside a tool call (1 row)"],
    )


def test_other_spellings_of_a_call(tokenizers):
    function, tools = {"name": "f", "arguments": '{"x":1}'}, [{"name": "f", "description": "Adds."}]
    share_gpt = [
        *({"from": "developer", "value": "s"}, {"from": "human", "value": "q"}),
        {"from": "function_call", "value": '{"name": "f", "parameters": "{\\"x\\":1}"}'},
        {"from": "observation", "value": 2},
    ]
    legacy = chat("q", {"function_call": function}, {"role": "function", "content": "2"})
    for row in ({"conversations": share_gpt, "tools": tools}, legacy | {"functions": tools}):
        row |= {"system": "s"}
        wanted = '<s>s\n<|ask|>q<|bot|><|use|>f {"x":1}<|used|></s><|got|>2'
        assert read(tokenizers["textual"], row)[0] == wanted
        assert read(tokenizers["channels"], row)[0].startswith("2025-01-01f: Adds.\n")


def test_a_field_that_the_template_compares_is_still_found(tmp_path):
    template = QUIRKY["channels"].replace(" for {{", "{{ ' built-in' if seen.name == 'f' }} for {{")
    row = chat("q", {"tool_calls": [call()]}, {"role": "tool", "content": {"n": 1}}, "a")
    assert read(tokenizer_for(template, tmp_path), row)[1:] == (
        [" built-in for f<|say|>{}<|run|>", "<|say|>a<|done|>"],
        [],
    )


def test_each_row_has_its_own_generation_prompt(tmp_path):
    header = "<|open|>assistant\n{{ '<think></think>' if '/brief' in messages[0].content }}"
    template = (
        "{% for m in messages %}{% if m.role == 'assistant' %}" + header + "{% endif %}"
        "{{ m.content.replace('/brief', '') | trim }}<|shut|>{% endfor %}"
        "{% if add_generation_prompt %}" + header + "{% endif %}"
    )
    tokenizer = tokenizer_for(template, tmp_path)
    for question in ("q", "q /brief", "/brief"):
        text, found, _ = read(tokenizer, chat(question, "a"))
        assert (found, "<think>" in text) == (["a<|shut|>"], "/brief" in question)


def test_a_turn_that_the_next_header_ends(tmp_path):
    template = (
        "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% for c in m.tool_calls or [] %}"
        "<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}{% endfor %}"
        "{{ '<|assistant|>' if add_generation_prompt }}{# <|user|> <|tool|> #}"
    )
    row = chat("q", "a", "r", {"tool_calls": [call()]})
    assert read(tokenizer_for(template, tmp_path), row)[1] == [
        "a<|user|>",
        '<tool_call>{"name": "f", "arguments": {}}</tool_call><|tool|>',
    ]


def test_only_the_start_of_a_huge_conversation_is_tokenised(tokenizers, monkeypatch):
    tokenizer, lengths = tokenizers["simple"].hf_tokenizer, []
    tokenise = type(tokenizer).__call__
    monkeypatch.setattr(
        type(tokenizer),
        "__call__",
        lambda self, text, **options: lengths.append(len(text)) or tokenise(self, text, **options),
    )
    encoded = encode(tokenizers["simple"], chat("q", "a" * 10**6), seq_len=24)
    assert (targets_of(tokenizers["simple"], encoded), encoded.counts["cut"]) == (["aaaa"], 1)
    assert max(lengths) < 10**4


@pytest.mark.parametrize(
    ("text", "version", "ids"),
    [
        ("<s>a", 3, [256, 97, 257]),
        ("<s>a</s>", 3, [256, 97, 257]),
        ("a</s>\n", 3, [256, 97, 257, 10]),
        ("a</s>b", 3, [256, 97, 257, 98, 257]),
        ("<s>a</s>\n", 2, [256, 256, 97, 257, 10, 257]),
    ],
)
def test_a_text_gets_no_second_bos_or_eos(tokenizers, text, version, ids):
    assert encode(tokenizers["simple"], {"text": text}, version).tokens[:, 0].tolist() == ids


@pytest.mark.parametrize("version", [1, 2])
def test_earlier_versions_keep_their_tokens(tokenizers, version):
    """These are the results of the release that wrote version 2."""
    row = chat("q", {"content": "bad", "loss": False}, "r", [{"text": "a "}, {"text": "b"}])
    assert read(tokenizers["inline"], row | {"label": False}, version=version)[:2] == (
        "<|turn>user\nq<turn|>\n<|turn>assistant\nbad<turn|>\n"
        "<|turn>user\nr<turn|>\n<|turn>assistant\na b<turn|>\n",
        ["bad<turn|>", "a b<turn|>"],
    )
    row = chat("q", {"tool_calls": [call(), call("f", x=1)]}, {"role": "tool", "content": {"n": 1}})
    assert read(tokenizers["channels"], row, version=version)[:2] == (
        "2025-01-01<|from|>user<|say|>q<|over|><|from|>model for f<|say|>{}<|run|>"
        '<|from|>f<|say|>"{\\"n\\": 1}"<|over|>',
        [' for f<|say|>{}<|run|><|from|>f<|say|>"'],
    )
