"""Conversations as people store them, brought into the one form that chat templates take."""

import json
from typing import Any, NamedTuple

from strategies import UserError

ROLES = {
    **{"system": "system", "developer": "system", "user": "user", "human": "user"},
    **dict.fromkeys(("assistant", "gpt", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
}
Message = dict[str, Any]


class Conversation(NamedTuple):
    messages: list[Message]
    taught: frozenset[int]
    """The assistant's messages that the loss falls on."""
    tools: list[Any] | None = None


def read_conversation(
    name: str, cell: Any, row: dict[str, Any], first_taught: int = 0
) -> Conversation:
    """The row may give `system` and `tools` too."""
    turns = from_json(cell, name)
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise UserError(f'{name} must be a list such as [{{"role": "user", "content": "..."}}].')
    messages, taught = [], set()
    for number, turn in enumerate(turns):
        message = _message(turn, f"turn {number + 1}")
        if number == 0 and "system" in row and message["role"] != "system":
            messages.append({"role": "system", "content": as_text(row["system"], "system")})
        says_something = message["content"].strip() or "tool_calls" in message
        is_wanted = number >= first_taught and turn.get("weight") != 0
        if message["role"] == "assistant" and says_something and is_wanted:
            taught.add(len(messages))
        if says_something or message["role"] != "system":
            messages.append(message)
    return Conversation(messages, frozenset(taught), from_json(row.get("tools"), "tools") or None)


def _message(turn: dict[str, Any], name: str) -> Message:
    message = {key: value for key, value in turn.items() if value is not None}
    role = str(message.pop("from", message.get("role"))).strip().lower()
    if role not in ROLES:
        given = f"the role {role[:40]!r}" if role != "none" else "no role"
        raise UserError(f"{name} has {given}. It must be system, user, assistant or tool.")
    content = message.pop("value", message.get("content"))
    calls = from_json(message.pop("tool_calls", []), f"tool_calls of {name}")
    calls = calls or message.pop("function_call", None)
    if role == "function_call":
        content, calls = "", from_json(content, name)
    if calls:
        calls = calls if isinstance(calls, list) else [calls]
        message["tool_calls"] = [_call(call, name) for call in calls]
    elif turn.keys().isdisjoint({"content", "value"}) and turn.keys() - {"role", "from"}:
        raise UserError(f"{name} has no content. It has: {', '.join(turn)}.")
    if ROLES[role] == "tool" and isinstance(content, dict):
        content = json.dumps(content, ensure_ascii=False)
    return message | {"role": ROLES[role], "content": _content(content, name)}


def _content(content: Any, name: str) -> str:
    if not isinstance(content, list):
        return as_text(content, f"the content of {name}")
    parts = [part if isinstance(part, dict) else {"text": part} for part in content]
    for part in (part for part in parts if "text" not in part):
        raise UserError(f"{name} has a part of type {part.get('type')}. Only text is trained on.")
    return "".join(as_text(part["text"], f"a part of {name}") for part in parts)


def _call(call: Any, name: str) -> dict[str, Any]:
    """Templates want the arguments as an object. OpenAI's format has them as a string."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise UserError(f"a tool call in {name} needs a name and arguments.")
    arguments = from_json(function.get("arguments") or {}, f"the arguments in {name}")
    named = {"id": call["id"]} if call.get("id") else {}
    return named | {
        "type": "function",
        "function": {"name": function["name"], "arguments": arguments},
    }


def from_json(cell: Any, name: str) -> Any:
    """A table's cell can hold a list or an object only as JSON."""
    try:
        return json.loads(cell) if isinstance(cell, str) else cell
    except (ValueError, RecursionError):
        raise UserError(f"{name} is text that is not valid JSON.") from None


def as_text(cell: Any, name: str) -> str:
    if isinstance(cell, bool | int | float):
        return json.dumps(cell)
    if not isinstance(cell, str | None):
        raise UserError(f"{name} must be a string, not {type(cell).__name__}.")
    try:
        (cell or "").encode()
    except UnicodeEncodeError:
        raise UserError(f"{name} has half of a \\u surrogate pair. Mend or drop it.") from None
    return cell or ""
