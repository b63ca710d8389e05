"""This module reads one turn of a conversation, as OpenAI, ShareGPT or a trainer writes it."""

import json
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from orchestrator.data.records.cells import as_flag, as_text, from_json, is_blank, is_null, take
from strategies import UserError

ROLES = {
    **{"system": "system", "developer": "system", "user": "user", "human": "user"},
    **dict.fromkeys(("assistant", "gpt", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
}
REASONING = ("reasoning_content", "thinking", "reasoning")
TEXT_TYPES = ("text", "input_text", "output_text", "refusal")
TARGET_FLAGS = (
    *("weight", "loss", "train", "training", "trainable", "learn"),
    *("loss_mask", "step_loss_mask", "loss_weight", "loss_scale"),
)
"""If one of these is false or 0, the turn or the part is not a target."""


class Part(NamedTuple):
    text: str
    masked: tuple[range, ...] = ()  # These characters of the text are not targets.


class Call(NamedTuple):
    name: str
    arguments: Any
    arguments_text: str  # Some templates take the arguments as JSON text.
    id: Any


@dataclass
class Turn:
    role: str
    parts: list[Part] = field(default_factory=list)
    result: Any = None  # A tool's result may be an object or a list. `parts` then has its JSON.
    reasoning: str = ""
    reasoning_field: str = ""  # This is the row's name for the reasoning.
    calls: list[Call] = field(default_factory=list)
    is_target: bool = False
    extras: dict[str, Any] = field(default_factory=dict)  # The template gets these as they are.
    dropped: set[str] = field(default_factory=set)  # No template gets these fields.

    @property
    def text(self) -> str:
        return "".join(part.text for part in self.parts)

    @property
    def is_empty(self) -> bool:
        return not (self.text.strip() or self.reasoning or self.calls)


def read_turn(given: dict[str, Any], name: str) -> Turn:
    fields = {key: value for key, value in given.items() if not is_blank(value)}
    # With OpenAI's two fields, a `from` or a `value` beside them is only an annotation.
    is_openai = "content" in fields and str(fields.get("role")).strip().lower() in ROLES
    role = str(take(fields, ("role",) if is_openai else ("from", "role"))[1]).strip().lower()
    if role not in ROLES:
        found = f"the role {role[:40]!r}" if role != "none" else "no role"
        raise UserError(f"{name} has {found}. It must be system, user, assistant or tool.")
    turn = Turn(ROLES[role])
    for key in [key for key in REASONING if not isinstance(fields.get(key, ""), str)]:
        del fields[key]  # This is a setting, such as "thinking": false, and not the reasoning.
        turn.dropped.add(key)
    turn.reasoning_field, reasoning = take(fields, REASONING)
    turn.reasoning = as_text(reasoning, f"the reasoning of {name}")
    for copy in [key for key in REASONING if key in fields]:
        if fields.pop(copy) != reasoning:
            turn.dropped.add(copy)

    key, content = take(fields, ("content",) if is_openai else ("value", "content"))
    if not key:  # Blank content is not in `fields`, but whitespace or an empty result may matter.
        content = given.get("value", given.get("content"))
    key, calls = take(fields, ("tool_calls", "function_call"))
    calls = from_json(calls, f"{key} of {name}")
    if role == "function_call" and not calls:
        content, calls = None, from_json(content, name)
    if calls:
        calls = calls if isinstance(calls, list) else [calls]
        turn.calls = [_read_call(call, name, turn) for call in calls]
    _read_content(content, name, turn)
    turn.is_target = _read_flags(fields, name, turn) and turn.role == "assistant"
    if turn.role == "assistant" and "train_detail" in fields:
        turn.parts = [_read_train_detail(fields.pop("train_detail"), turn.text, name)]
    if turn.is_empty and fields and given.keys().isdisjoint({"content", "value"}):
        raise UserError(f"{name} has no content field. Rename one of these: {', '.join(fields)}.")
    turn.is_target &= not turn.is_empty
    turn.extras = fields
    return turn


def _read_flags(fields: dict[str, Any], name: str, turn: Turn) -> bool:
    """Removes the flags of a turn or a part, and returns whether they let it be a target."""
    flags = {key: fields.pop(key) for key in (*TARGET_FLAGS, "masked") if key in fields}
    if as_flag(fields.get("label")) is not None:  # Any other label is an annotation.
        flags["label"] = fields.pop("label")
    wanted = {key: as_flag(value) for key, value in flags.items()}
    if turn.role != "assistant":  # Only the assistant's turns can be targets.
        turn.dropped |= {
            f"{key} of a {turn.role} turn" for key, on in wanted.items() if on != (key == "masked")
        }
        return False
    if "mask" in fields:
        raise UserError(
            f"{name} has a field called mask, which means opposite things to different trainers. "
            'Write "weight": 0 for an answer that is not a target.'
        )
    for key, on in wanted.items():
        if on is None:
            raise UserError(
                f"{key} of {name} is {str(flags[key])[:40]}, but all targets have the same "
                "weight. Write 1 or true for a target, and 0 or false for any other answer."
            )
    return all(on != (key == "masked") for key, on in wanted.items())


def _read_content(content: Any, name: str, turn: Turn) -> None:
    if turn.role == "tool" and isinstance(content, dict | list) and not _are_parts(content):
        turn.result = content
        content = json.dumps(content, ensure_ascii=False, default=str)
    for part in content if isinstance(content, list) else [content]:
        if isinstance(part, dict):
            _read_part(part, name, turn)
        else:
            turn.parts.append(Part(as_text(part, f"the content of {name}")))


def _are_parts(content: Any) -> bool:
    kinds = (*TEXT_TYPES, "image", "image_url")
    if not content or not isinstance(content, list):
        return False
    return all(
        isinstance(part, dict) and (part.get("type") in kinds or part.keys() == {"text"})
        for part in content
    )


def _read_part(part: dict[str, Any], name: str, turn: Turn) -> None:
    fields = {key: value for key, value in part.items() if not is_null(value)}
    kind = fields.pop("type", "text")
    if kind not in (*TEXT_TYPES, *REASONING):
        raise UserError(f"{name} has a part of type {str(kind)[:40]}. Keep only the text parts.")
    key, text = take(fields, (kind, "text", "value", "content"))
    if fields and not key:
        raise UserError(f"{name} has a part with {', '.join(fields)} and no text. Correct it.")
    text = as_text(text, f"a part of {name}")
    if kind in REASONING:
        turn.reasoning_field, turn.reasoning = kind, turn.reasoning + text
    else:
        is_target = _read_flags(fields, f"a part of {name}", turn) or turn.role != "assistant"
        turn.parts.append(Part(text, () if is_target else (range(len(text)),)))
    turn.dropped |= {f"{key} of a part" for key, value in fields.items() if not is_blank(value)}


def _read_train_detail(cell: Any, text: str, name: str) -> Part:
    """Reads axolotl's ranges of characters, which include their ends. The rest is not a target."""
    try:
        details = from_json(cell, f"train_detail of {name}")
        ranges = [(d["begin_offset"], d["end_offset"] + 1, as_flag(d["train"])) for d in details]
        masked, done = [], 0
        for start, stop, is_target in sorted(ranges):
            if is_target is None or start < done or stop < start:
                raise ValueError
            masked.append(range(done, start if is_target else stop))
            done = stop
        return Part(text, tuple(filter(None, (*masked, range(done, len(text))))))
    except (KeyError, TypeError, ValueError):
        raise UserError(
            f"train_detail of {name} must be a list of ranges that do not overlap, such as "
            '{"begin_offset": 0, "end_offset": 4, "train": true}.'
        ) from None


def _read_call(call: Any, name: str, turn: Turn) -> Call:
    fields = dict(call) if isinstance(call, dict) else {}
    function = from_json(fields.pop("function", None), f"a tool call in {name}")
    fields |= function if isinstance(function, dict) else {}
    fields = {key: value for key, value in fields.items() if not is_blank(value)}
    if not isinstance(function_name := fields.pop("name", None), str):
        raise UserError(f"a tool call in {name} needs a name and arguments.")
    given = take(fields, ("arguments", "parameters", "args", "input"))[1] or {}
    arguments = from_json(given, f"the arguments in {name}")
    text = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False, default=str)
    call_id = take(fields, ("id", "call_id"))[1]
    turn.dropped |= {f"{key} of a tool call" for key in fields.keys() - {"type", "index"}}
    return Call(function_name, arguments, as_text(text, f"the arguments in {name}"), call_id)
