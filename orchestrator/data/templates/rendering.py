"""This module renders a conversation, and finds where each of its fields went.

Few templates mark the turns, and many rewrite or leave out some of them. So a second rendering has
markers around every piece of text. A piece whose markers do not appear was left out. A field that
cannot hold a marker was left out if the text stays the same without it.
"""

import re
from collections import defaultdict
from typing import Any, NamedTuple

from orchestrator.data.records.conversation import Conversation
from orchestrator.data.templates.messages import CALL_ID, messages_for, variables_for
from orchestrator.data.templates.template import Message, Template
from strategies import UserError

MARKER_START = "8264059173"
"""A marker is these digits, its number and a dot. No template escapes or changes such text."""


class Piece(NamedTuple):
    """A piece is a field's text, or a stretch of it between two tags that the template knows."""

    turn: int
    field: str  # This is "content", "reasoning", "call" or "arguments".
    item: int  # This is the index of the part or the call.
    characters: range  # These are its offsets in the field's text.
    next_tag: str


class Marker(NamedTuple):
    at: int  # This is an offset in the unmarked text.
    number: int  # Piece n begins at marker 2n, and ends at marker 2n + 1.


class Rendering:
    def __init__(self, template: Template, conversation: Conversation) -> None:
        self.template, self.conversation, self.turns = template, conversation, conversation.turns
        self._variables = variables_for(template, conversation.variables)
        self._messages = messages_for(template, self.turns)
        self.text = template.render(self._messages, self._variables)
        self._start = MARKER_START
        while self._start in self.text:
            self._start += "0"
        self._pattern = re.compile(rf"{self._start}(\d+)\.")
        self.pieces: list[Piece] = []
        self.markers: list[Marker] = []  # These are in the order of the text.
        self._unmarked: set[tuple[int, str]] = set()
        if not self._mark():
            self._leave_inspected_fields_unmarked()
        self.markers_of_turn: dict[int, list[int]] = defaultdict(list)  # These index `markers`.
        for index in range(len(self.markers)):
            self.markers_of_turn[self.piece_at(index).turn].append(index)

    def piece_at(self, index: int) -> Piece:
        return self.pieces[self.markers[index].number // 2]

    def lost_everything(self, turn: int) -> bool:
        """Returns whether the turn has text, and the template left all of it out."""
        if any(self.piece_at(index).characters for index in self.markers_of_turn.get(turn, ())):
            return False
        has_text = any(piece.characters for piece in self.pieces if piece.turn == turn)
        return has_text and all(number != turn for number, _ in self._unmarked)

    def prompt_for(self, turn: int, after: Marker | None) -> str | None:
        """Returns what follows a marker when the model is asked to write this turn."""
        try:
            text = self.template.render(self._marked[:turn], self._variables, prompting=True)
        except UserError:
            return None
        if after:
            text = text.rpartition(f"{self._start}{after.number}.")[2]
        return self._pattern.sub("", text)

    def dropped(self) -> set[str]:
        """Returns the names of the fields that were left out. Raises if a turn or a call was."""
        unnamed = self.conversation.variables.keys() - self._variables.keys()
        return unnamed | self._dropped_pieces() | self._dropped_extras()

    def _mark(self) -> bool:
        """Renders with markers, and returns whether that left the rest of the text unchanged."""
        self.pieces = []
        self._marked = messages_for(self.template, self.turns, self._mark_text)
        try:
            found = self._pattern.split(self.template.render(self._marked, self._variables))
        except UserError:
            return False
        self.markers, at = [], 0
        for text, number in zip(found[::2], found[1::2], strict=False):
            self.markers.append(Marker(at := at + len(text), int(number)))
        return "".join(found[::2]) == self.text

    def _mark_text(self, turn: int, field: str, item: int, text: str) -> str:
        """Puts markers inside any whitespace and tags, since the template may act on those."""
        if (turn, field) in self._unmarked or (not text.strip() and self.turns[turn].calls):
            return text
        stretches, offset = self.template.tags.split(text), 0
        for index, stretch in enumerate(stretches):
            if index % 2 == 0 and ((core := stretch.strip()) or not text.strip()):
                start, number = stretch.index(core), 2 * len(self.pieces)
                characters = range(offset + start, offset + start + len(core))
                next_tag = "".join(stretches[index + 1 : index + 2])
                self.pieces.append(Piece(turn, field, item, characters, next_tag))
                marked = f"{self._start}{number}.{core}{self._start}{number + 1}."
                stretches[index] = stretch[:start] + marked + stretch[start + len(core) :]
            offset += len(stretch)
        return "".join(stretches)

    def _leave_inspected_fields_unmarked(self) -> None:
        """Finds the fields in which a marker changes the text. The template thus reads them."""
        fields = sorted({(piece.turn, piece.field) for piece in self.pieces})
        self._unmarked = set(fields)
        for field in fields:
            self._unmarked.remove(field)
            if not self._mark():
                self._unmarked.add(field)
        if not self._mark():
            raise UserError(
                "the chat template gives different text each time. Set model.chat_template."
            )

    def _dropped_pieces(self) -> set[str]:
        seen, names = {marker.number for marker in self.markers}, set()
        for number, piece in enumerate(self.pieces):
            if not piece.characters or seen >= {2 * number, 2 * number + 1}:
                continue
            turn = self.turns[piece.turn]
            if piece.field == "call":
                raise _calls_left_out(len(turn.calls) > 1 and piece.item > 0)
            if piece.field == "reasoning":
                names.add(turn.reasoning_field)
            elif piece.field == "arguments":
                names.add("arguments of a tool call")
            elif turn.calls:
                names.add("content beside a tool call")
            elif "think" in piece.next_tag:
                names.add(f"reasoning before {piece.next_tag}")
            elif piece.turn in self.markers_of_turn:
                names.add(f"some content of {turn.role} turns")
            else:
                raise _turn_left_out(turn.role)
        # A turn with only tags, or a result with only numbers, has no piece.
        marked = {piece.turn for piece in self.pieces} | {turn for turn, _ in self._unmarked}
        for number in sorted(set(range(len(self.turns))) - marked):
            changed = self._messages.copy()
            changed[number] = changed[number] | {"content": self._start}
            if self._is_unchanged(changed, self._variables):
                raise _turn_left_out(self.turns[number].role)
        return names

    def _dropped_extras(self) -> set[str]:
        names = set()
        for name in self._variables.keys() & {"tools", "documents"}:
            others = {key: value for key, value in self._variables.items() if key != name}
            if self._is_unchanged(self._messages, others):
                names.add(name)
        fields = {(turn.role, name) for turn in self.turns for name in turn.extras}
        fields |= {(t.role, CALL_ID) for t in self.turns for c in t.calls if c.id is not None}
        if fields and not self._is_unchanged_without(fields):  # Most templates read none of them.
            fields = {field for field in fields if self._is_unchanged_without({field})}
        return names | {name for _, name in fields}

    def _is_unchanged_without(self, fields: set[tuple[str, str]]) -> bool:
        messages = messages_for(self.template, self.turns, without=fields)
        return self._is_unchanged(messages, self._variables)

    def _is_unchanged(self, messages: list[Message], variables: dict[str, Any]) -> bool:
        try:
            return self.template.render(messages, variables) == self.text
        except UserError:
            return False


def _turn_left_out(role: str) -> UserError:
    return UserError(
        f"the chat template leaves out its {role} turn. "
        "Put that text into a user's turn, or set model.chat_template."
    )


def _calls_left_out(after_the_first: bool) -> UserError:
    if after_the_first:
        return UserError(
            "the chat template leaves out tool calls after the first of a turn. "
            "Give each call a turn of its own, followed by its result."
        )
    return UserError(
        "the chat template leaves out tool calls. Set model.chat_template to one that "
        "has them, or write the call in the turn's content."
    )
