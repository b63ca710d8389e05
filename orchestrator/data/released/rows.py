"""This module interprets a row as versions 1 and 2 did.

Only a run that has already read its files comes here, so nothing is checked again.
"""

import json
import re
from contextlib import suppress
from itertools import compress
from typing import Any, NamedTuple

from orchestrator.data.records.rows import (
    CONVERSATION_COLUMNS,
    Record,
    TextChunk,
    normalise,
    schemas,
)
from orchestrator.data.records.token_rows import TokenizedDocument
from orchestrator.data.records.turns import ROLES
from orchestrator.data.templates.template import Message


class Chat(NamedTuple):
    messages: list[Message]
    target_turns: set[int]
    tools: Any
    separator: str | None = None  # A prompt and its answer are joined by this, if no template is.


def document(
    record: Record, text_field: str, version: int
) -> TextChunk | TokenizedDocument | Chat | None:
    given = record.value
    if isinstance(given, TextChunk):
        return given
    given = json.loads(given.lstrip("\ufeff")) if isinstance(given, str) else given
    row = {normalise(name): cell for name, cell in given.items()}
    if text_field in given:
        row[normalise(text_field)] = given[text_field]
    if version == 1:
        row["attention_mask"] = None
    filled = {
        name: cell
        for name, cell in row.items()
        if cell is not None and cell != [] and (not isinstance(cell, str) or cell.strip())
    }
    for schema in schemas(text_field):
        if row.keys() >= set(schema) and not filled.keys().isdisjoint(schema):
            return _read(schema, filled)
    return None


def _read(schema: tuple[str, ...], row: dict[str, Any]) -> TextChunk | TokenizedDocument | Chat:
    for name in set(schema) - {"text"}:
        cell = row.get(name)
        if isinstance(cell, str) and re.match(r'\s*\[\s*\{\s*"(role|from|content|value)"', cell):
            with suppress(ValueError, RecursionError):
                row[name] = json.loads(cell)
    name, cell = schema[0], row.get(schema[0])
    if name == "input_ids":
        ids, labels = _json(cell), _json(row.get("labels", cell))
        mask = _json(row.get("attention_mask", []))
        mask = mask if len(mask) == len(ids) else [1] * len(ids)
        return TokenizedDocument(list(compress(ids, mask)), list(compress(labels, mask)))
    if len(schema) == 1:
        is_chat = name in CONVERSATION_COLUMNS or isinstance(cell, list)
        return _chat(_json(cell), row, 0) if is_chat else TextChunk(_text(cell))
    answer = row.get(schema[1], "")
    reply = answer if isinstance(answer, list) else [{"role": "assistant", "content": answer}]
    if isinstance(cell, list):
        return _chat([*cell, *reply], row, len(cell))
    parts = (name, "input", "context") if name == "instruction" else ("context", name, "input")
    prompt = "\n\n".join(_text(row[part]) for part in parts if part in row)
    turns = [
        {"role": role, "content": content}
        for pair in (*_json(row.get("history", [])), (prompt, answer))
        for role, content in zip(("user", "assistant"), pair, strict=True)
    ]
    separator = "" if schema[1] == "completion" else "\n"
    return _chat(turns, row, len(turns) - 1)._replace(separator=separator)


def _chat(turns: list[Message], row: dict[str, Any], first_target: int) -> Chat:
    messages, target_turns = [], set()
    for number, turn in enumerate(turns):
        message = _message(turn)
        if number == 0 and "system" in row and message["role"] != "system":
            messages.append({"role": "system", "content": _text(row["system"])})
        has_content = message["content"].strip() or "tool_calls" in message
        may_be_target = number >= first_target and turn.get("weight") != 0
        if message["role"] == "assistant" and has_content and may_be_target:
            target_turns.add(len(messages))
        if has_content or message["role"] != "system":
            messages.append(message)
    return Chat(messages, target_turns, _json(row.get("tools")) or None)


def _message(turn: Message) -> Message:
    message = {key: value for key, value in turn.items() if value is not None}
    role = str(message.pop("from", message.get("role"))).strip().lower()
    content = message.pop("value", message.get("content"))
    calls = _json(message.pop("tool_calls", [])) or message.pop("function_call", None)
    if role == "function_call":
        content, calls = "", _json(content)
    if calls:
        message["tool_calls"] = [*map(_call, calls if isinstance(calls, list) else [calls])]
    if isinstance(content, dict):
        content = json.dumps(content, ensure_ascii=False)
    parts = content if isinstance(content, list) else [content]
    content = "".join(_text(part["text"] if isinstance(part, dict) else part) for part in parts)
    return message | {"role": ROLES[role], "content": content}


def _call(call: dict[str, Any]) -> dict[str, Any]:
    given = call.get("function", call)
    function = {"name": given["name"], "arguments": _json(given.get("arguments") or {})}
    return ({"id": call["id"]} if call.get("id") else {}) | {
        "type": "function",
        "function": function,
    }


def _json(cell: Any) -> Any:
    return json.loads(cell) if isinstance(cell, str) else cell


def _text(cell: Any) -> str:
    return json.dumps(cell) if isinstance(cell, bool | int | float) else cell or ""
