"""This module puts a conversation into the form that one chat template takes."""

from collections.abc import Callable, Container
from typing import Any

from orchestrator.data.records.turns import REASONING, Part, Turn
from orchestrator.data.templates.template import Message, Template, text_parts, wrapped

CALL_ID = "id of a tool call"
Mark = Callable[[int, str, int, str], str]
"""This maps (turn's index, field, part's or call's index, text) to the text with markers."""


def variables_for(template: Template, given: dict[str, Any]) -> dict[str, Any]:
    found = {name: value for name, value in given.items() if template.names(name)}
    if "tools" in found and not template.takes_bare_tools:
        found["tools"] = [tool if "function" in tool else wrapped(tool) for tool in found["tools"]]
    return found


def parts_for(template: Template, turn: Turn) -> list[Part]:
    """Returns the turn's parts, joined into one unless the template takes a list of them."""
    if len(turn.parts) == 1 or (turn.parts and turn.role in template.roles_with_parts):
        return turn.parts
    masked, offset = [], 0
    for text, ranges in turn.parts:
        masked += [range(offset + found.start, offset + found.stop) for found in ranges]
        offset += len(text)
    return [Part(turn.text, tuple(masked))]


def messages_for(
    template: Template,
    turns: list[Turn],
    mark: Mark = lambda turn, field, item, text: text,
    without: Container[tuple[str, str]] = (),
) -> list[Message]:
    """Returns the template's messages. `without` has the (role, field) pairs to leave out."""
    return [_message(template, number, turn, mark, without) for number, turn in enumerate(turns)]


def _message(
    template: Template, number: int, turn: Turn, mark: Mark, without: Container[tuple[str, str]]
) -> Message:
    message: Message = {"role": turn.role}
    if turn.result is not None and template.takes_results[isinstance(turn.result, list)]:
        message["content"] = _map_text(turn.result, lambda text: mark(number, "content", 0, text))
    else:
        parts = enumerate(parts_for(template, turn))
        texts = [mark(number, "content", item, part.text) for item, part in parts]
        message["content"] = text_parts(texts) if template.only_parts or texts[1:] else texts[0]
    if turn.reasoning:  # Templates differ in their name for it.
        message |= dict.fromkeys(REASONING, mark(number, "reasoning", 0, turn.reasoning))
    for item, call in enumerate(turn.calls):
        given = call.arguments if template.takes_argument_objects else call.arguments_text
        function = {
            "name": mark(number, "call", item, call.name),
            "arguments": _map_text(given, lambda text: mark(number, "arguments", 0, text)),
        }
        has_id = call.id is not None and (turn.role, CALL_ID) not in without
        call_id = {"id": call.id} if has_id else {}
        message.setdefault("tool_calls", []).append(call_id | wrapped(function))
    extras = {key: value for key, value in turn.extras.items() if (turn.role, key) not in without}
    return extras | message


def _map_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {key: _map_text(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_text(item, change) for item in value]
    return change(value) if isinstance(value, str) and value.strip() else value
