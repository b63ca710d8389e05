"""This module makes conversations of every form, in which each field holds a different word."""

import json
import random
from dataclasses import dataclass, field

FORMS = (
    *("plain", "system", "system column", "two rounds", "parts", "ShareGPT", "names", "documents"),
    *("reasoning_content", "thinking", "<think> in the content", "no thinking", "weight 0"),
    *("adjacent answers", "empty answer", "ending on a question", "special tokens in a question"),
    *("<tool_response> in a question", "tools", "call", "two calls", "call after call"),
    *("text beside a call", "arguments as text", "result as an object", "result as a list"),
    *("result of numbers", "ending on a call", "ending on a result"),
)
WITH_CALLS = set(FORMS[FORMS.index("call") :])
FLAGS = ({"weight": 0}, {"loss": False}, {"train": "false"}, {"loss_mask": 0}, {"masked": True})


@dataclass
class Word:
    text: str
    turn: int | None
    field: str  # If the word is not in the text, a dropped field must have this in its name.


@dataclass
class Case:
    forms: set[str]
    row: dict = field(default_factory=dict)  # This is what the user's file holds.
    messages: list = field(default_factory=list)  # This is the same, as `transformers` takes it.
    variables: dict = field(default_factory=dict)
    targets: list = field(default_factory=list)  # These are indices of `messages`.
    words: list = field(default_factory=list)

    def word(self, field, in_turn=True):
        text = f"w{len(self.words):03}w"
        self.words.append(Word(text, len(self.messages) if in_turn else None, field))
        return text


def random_forms(draw):
    """Half of these have no tool call, since many templates have none."""
    choices = draw.choice([FORMS, [form for form in FORMS if form not in WITH_CALLS]])
    return set(draw.sample(choices, draw.randint(2, 6)))


def make_case(forms, seed=0, special_tokens=()):
    case, draw = Case(forms), random.Random(seed)
    saved = []

    def add(role, content, is_target=False, written=None, **fields):
        if "names" in forms and role in ("user", "assistant"):
            fields["name"] = case.word("name")
        case.targets += [len(case.messages)] * is_target
        case.messages.append({"role": role, "content": content, **fields})
        saved.append(case.messages[-1] | (written or {}))

    def text():
        if "parts" in forms:
            texts = case.word("content") + " and ", case.word("content") + "."
            return [{"type": "text", "text": text} for text in texts]
        ends = draw.choice([("", ""), ("", ""), (" ", "\n"), ("é ", " ✓"), ("<b>", "</b>")])
        return ends[0] + case.word("content") + ends[1]

    def answer(calls=None, is_last=False):
        fields = {
            name: case.word(name) for name in ("reasoning_content", "thinking") if name in forms
        }
        for extra in [*fields][1:]:
            del fields[extra], case.words[-1]
        think = ""
        if "<think> in the content" in forms and not fields and not calls:
            think = f"<think>\n{case.word('think')}\n</think>\n\n"
        content = text() if not calls or "text beside a call" in forms else ""
        if think:
            content = think + (content if isinstance(content, str) else _joined(content))
        is_masked = "weight 0" in forms and not is_last and draw.random() < 0.7
        written = dict(draw.choice(FLAGS)) if is_masked else {}
        if calls:
            fields["tool_calls"] = [_call(case, number) for number in calls]
            written |= {"content": content or None}
            if "arguments as text" in forms:
                written["tool_calls"] = arguments_as_text(fields["tool_calls"])
        add("assistant", content, not is_masked, written, **fields)

    def result(number):
        if "result of numbers" in forms:
            case.words.append(Word(str(found := 73190 + number), len(case.messages), "content"))
            content = {"degrees": found}
        elif forms & {"result as an object", "result as a list"}:
            content = {"degrees": 3, "sky": case.word("content")}
            content = [content] if "result as a list" in forms else content
        else:
            content = case.word("content")
        add("tool", content, tool_call_id=f"call{number:05}")

    if forms & {"system", "system column"}:
        add("system", case.word("content") if "system column" in forms else text())
    rounds = 2 if forms & {"two rounds", "weight 0", "empty answer"} else 1
    rounds += "<tool_response> in a question" in forms
    for number in range(rounds):
        is_last = number == rounds - 1
        if "<tool_response> in a question" in forms and is_last:
            add("user", f"<tool_response>\n{case.word('content')}\n</tool_response>")
        elif "special tokens in a question" in forms:
            tokens = draw.sample(special_tokens, min(4, len(special_tokens)))
            add("user", tokens[0] + case.word("content") + "".join(tokens) + case.word("content"))
        else:
            add("user", text())
        if "empty answer" in forms and number == 0:
            add("assistant", "")
            continue
        for step in range(bool(forms & WITH_CALLS) + ("call after call" in forms)):
            calls = [4 * number + 2 * step + n for n in range(1 + ("two calls" in forms))]
            ends_here = is_last and step == ("call after call" in forms)
            answer(calls, ends_here and bool(forms & {"ending on a call", "ending on a result"}))
            if ends_here and "ending on a call" in forms:
                break
            for call in calls:
                result(call)
        if not (is_last and forms & {"ending on a call", "ending on a result"}):
            if "adjacent answers" in forms:
                answer()
            answer(is_last=is_last)
    if "ending on a question" in forms and case.messages[-1]["role"] == "assistant":
        add("user", text())

    if forms & {"tools", *WITH_CALLS}:
        schema = {"type": "object", "properties": {"city": {"type": "string", "description": "."}}}
        function = {"name": "look", "description": case.word("tools", False), "parameters": schema}
        case.variables["tools"] = [{"type": "function", "function": function}]
    if "documents" in forms:
        case.variables["documents"] = [{"doc_id": 1, "text": case.word("documents", False)}]
    case.row = {"messages": saved, **case.variables}
    if "no thinking" in forms:
        case.variables["enable_thinking"] = False
        case.row["chat_template_kwargs"] = {"enable_thinking": False}
    if "system column" in forms:
        case.row["system"] = saved.pop(0)["content"]
    if "ShareGPT" in forms:
        case.row["conversations"] = list(map(_share_gpt, case.row.pop("messages")))
    return case


def arguments_as_text(calls):
    return [
        call | {"function": (f := call["function"]) | {"arguments": json.dumps(f["arguments"])}}
        for call in calls
    ]


def _joined(parts):
    return "".join(part["text"] for part in parts)


def _call(case, number):
    function = {"name": case.word("call"), "arguments": {"at": 9, "city": case.word("arguments")}}
    return {"id": f"call{number:05}", "type": "function", "function": function}


def _share_gpt(turn):
    roles = {"user": "human", "assistant": "gpt", "tool": "observation", "system": "system"}
    others = {key: value for key, value in turn.items() if key not in ("role", "content")}
    return {"from": roles[turn["role"]], "value": turn["content"], **others}
