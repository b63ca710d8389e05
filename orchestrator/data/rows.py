"""What a record means: text, token ids, one exchange or a conversation."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from itertools import compress
from typing import Any, NamedTuple

from orchestrator.data.conversation import Conversation, as_text, from_json, read_conversation
from strategies import IGNORED, UserError

CONVERSATIONS = ("messages", "conversations", "conversation")
EXCHANGES = (
    *(("prompt", "completion"), ("prompt", "response"), ("prompt", "answer")),
    *(("question", "answer"), ("instruction", "output"), ("instruction", "response")),
)
EXTRAS = ("labels", "input", "context", "system", "tools", "history", "attention_mask")


class Piece(NamedTuple):
    """Some or all of a document's text."""

    text: str
    opens: bool = True
    closes: bool = True


class Tokens(NamedTuple):
    ids: list[int]
    labels: list[int]


class Exchange(NamedTuple):
    conversation: Conversation
    prompt: str
    """For a model without a chat template."""
    answer: str


class Record(NamedTuple):
    origin: str
    """Its file and its line or row."""
    value: Any
    """A row, a line of JSON, or a piece of a text file."""
    size: int


Document = Piece | Tokens | Exchange | Conversation


def _plain(name: str) -> str:
    return name.strip().casefold()


def _shapes(text_field: str) -> list[tuple[str, ...]]:
    """Of two that a row has, the earlier counts."""
    named = _plain(text_field)
    usual: list[tuple[str, ...]] = [*((name,) for name in CONVERSATIONS), *EXCHANGES]
    chosen = [shape for shape in usual if shape[0] == named]
    return [("input_ids",), *chosen, (named,), *(usual if named == "text" else ())]


def has_shape(columns: Iterable[str], text_field: str) -> bool:
    present = set(map(_plain, columns))
    return any(present.issuperset(shape) for shape in _shapes(text_field))


def columns_read(columns: Iterable[str], text_field: str) -> list[str]:
    wanted = {*EXTRAS, *(name for shape in _shapes(text_field) for name in shape)}
    return [name for name in columns if _plain(name) in wanted]


def unknown_columns(origin: str, columns: Iterable[str], text_field: str) -> UserError:
    found = ", ".join(name.strip()[:40] for name in list(columns)[:20]) or "nothing"
    others = ", messages, prompt and completion, question and answer, instruction and output,"
    return UserError(
        f"{origin} has no column {text_field}{others * (text_field == 'text')} or input_ids. "
        f"It has: {found}. Set data.text_field to the column with the text or the conversation. "
        "Rows that are nested in another object must be saved on their own."
    )


def document(record: Record, text_field: str, reads_masks: bool = True) -> Document | None:
    """None for a row with nothing in it."""
    if isinstance(record.value, Piece):
        return record.value
    given = _object(record)
    if not has_shape(given, text_field):
        raise unknown_columns(record.origin, given, text_field)
    row = {_plain(name): cell for name, cell in given.items()}
    row |= {_plain(text_field): given[text_field]} if text_field in given else {}
    row |= {} if reads_masks else {"attention_mask": None}
    filled = {name: cell for name, cell in row.items() if not _is_blank(cell)}
    try:
        for shape in _shapes(text_field):
            if row.keys() >= set(shape) and not filled.keys().isdisjoint(shape):
                return _read(shape, filled)
    except UserError as error:
        raise UserError(f"{record.origin}: {error}") from None
    return None


def _is_blank(cell: Any) -> bool:
    return cell is None or cell == [] or (isinstance(cell, str) and not cell.strip())


def _object(record: Record) -> dict[str, Any]:
    row, example = record.value, 'Each row must be one object, such as {"text": "..."}.'
    if isinstance(row, str):
        try:
            row = json.loads(row.lstrip("\ufeff"))  # files that were joined keep their marks
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", "too deep or too long")
            raise UserError(f"{record.origin} is not valid JSON ({reason}). {example}") from None
    if not isinstance(row, dict):
        raise UserError(f"{record.origin} is not an object. {example}")
    return row


def _read(shape: tuple[str, ...], row: dict[str, Any]) -> Document:
    row |= {name: _turns_or_text(row[name]) for name in shape if name in row and name != "text"}
    name, cell = shape[0], row.get(shape[0])
    if name == "input_ids":
        return _tokens(row)
    if len(shape) == 2:
        return _exchange(*shape, row)
    if name in CONVERSATIONS or isinstance(cell, list):
        return read_conversation(name, cell, row)
    return Piece(as_text(cell, name))


def _turns_or_text(cell: Any) -> Any:
    """A table has a conversation as JSON."""
    if isinstance(cell, str) and re.match(r'\s*\[\s*\{\s*"(role|from|content|value)"', cell):
        with suppress(ValueError, RecursionError):
            return json.loads(cell)
    return cell


def _exchange(asks: str, answers: str, row: dict[str, Any]) -> Exchange | Conversation:
    if isinstance(turns := row.get(asks), list):
        reply = row.get(answers, "")
        reply = reply if isinstance(reply, list) else [{"role": "assistant", "content": reply}]
        return read_conversation(asks, [*turns, *reply], row, first_taught=len(turns))
    parts = (asks, "input", "context") if asks == "instruction" else ("context", asks, "input")
    prompt = "\n\n".join(as_text(row[name], name) for name in parts if name in row)
    answer = as_text(row.get(answers), answers)
    earlier = from_json(row.get("history", []), "history")
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in earlier):
        raise UserError("history must be a list of [question, answer] pairs.")
    turns = [
        {"role": role, "content": content}
        for pair in (*earlier, (prompt, answer))
        for role, content in zip(("user", "assistant"), pair, strict=True)
    ]
    conversation = read_conversation(asks, turns, row, first_taught=len(turns) - 1)
    before = "\n\n".join(turn["content"] for turn in conversation.messages[:-1])
    return Exchange(conversation, before + "\n" * (answers != "completion"), answer)


def _tokens(row: dict[str, Any]) -> Tokens:
    ids = _whole_numbers(row["input_ids"], "input_ids")
    labels = _whole_numbers(row["labels"], "labels") if "labels" in row else ids
    if len(labels) != len(ids):
        raise UserError(
            f"it has {len(ids)} input_ids and {len(labels)} labels. "
            f"Give one label for each token, unshifted, with {IGNORED} where there is no loss."
        )
    mask = _whole_numbers(row.get("attention_mask", []), "attention_mask")
    if len(mask) == len(ids):
        return Tokens(list(compress(ids, mask)), list(compress(labels, mask)))
    return Tokens(ids, labels)


def _whole_numbers(cell: Any, name: str) -> list[int]:
    numbers = from_json(cell, name)
    if not isinstance(numbers, list) or not set(map(type, numbers)) <= {int}:
        raise UserError(f"{name} must be a list of whole numbers.")
    return numbers
