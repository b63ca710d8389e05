"""This module finds the characters of a rendered conversation that the assistant generates.

A target begins where the template's generation prompt ends, and runs through the token with which
the template ends that turn.
"""

import re
from difflib import SequenceMatcher
from functools import lru_cache
from itertools import product

from orchestrator.data.templates.messages import parts_for
from orchestrator.data.templates.rendering import Rendering
from strategies import UserError

HEADER_CHARACTERS = 200  # A turn's header lies within this distance of the turn's text.


class Targets:
    def __init__(self, rendering: Rendering) -> None:
        self._rendering, self._markers = rendering, rendering.markers
        self._header_lengths: dict[tuple[str, str], int] = {}
        self.text = rendering.text  # This gains an end token, if the template gives none.
        self.spans: list[range] = []
        self.masked: list[range] = []  # These are the exceptions within the spans.
        for number, turn in enumerate(rendering.turns):
            if turn.is_target:
                self._add_turn(number)
                self._add_masked_parts(number)

    def _add_turn(self, number: int) -> None:
        rendering, turn = self._rendering, self._rendering.turns[number]
        own = rendering.markers_of_turn.get(number, [])
        if rendering.lost_everything(number):  # It had only reasoning, which was left out.
            return
        if own:
            before = own[0] - 1
        else:
            earlier = range(len(self._markers))
            before = max((n for n in earlier if rendering.piece_at(n).turn < number), default=-1)
        start = self._start(number, before, bool(own))
        of_calls = {n for n in own if rendering.piece_at(n).field in ("call", "arguments")}
        # A result's header may repeat the name of the call, so only a first appearance counts.
        firsts = {self._markers[n].number: n for n in sorted(of_calls, reverse=True)}
        last = max(firsts.values() or own, default=before)
        if any(rendering.piece_at(index).turn != number for index in range(before + 1, last)):
            raise _cannot_locate(number)
        self.spans.append(range(start, stop := self._stop(number, last, start, bool(turn.calls))))
        # A template may put the text of a turn with calls after the results of those calls.
        if later := [n for n in own if n > last and n not in of_calls and self._offset(n) >= stop]:
            start = self._markers[later[0]].at
            self.spans.append(range(start, self._stop(number, later[-1], start, False)))

    def _start(self, number: int, before: int, is_marked: bool) -> int:
        """Returns the offset after the generation prompt, which follows the marker `before`."""
        marker = self._markers[before] if before >= 0 else None
        start = marker.at if marker else 0
        gap = self.text[start : self._offset(before + 1)]
        key = self._rendering.turns[number - 1].role, gap
        if key not in self._header_lengths:
            prompt = self._rendering.prompt_for(number, marker)
            if prompt is not None and gap.lstrip().startswith(prompt := prompt.lstrip()):
                length = len(gap) - len(gap.lstrip()) + len(prompt)
            elif not is_marked:
                raise _cannot_locate(number)
            elif prompt is None:
                length = len(gap)
            else:
                near = gap[-HEADER_CHARACTERS:]
                length = len(gap) - len(near) + _shared_header(near, prompt[-HEADER_CHARACTERS:])
            self._header_lengths[key] = length
        return start + self._header_lengths[key]

    def _stop(self, number: int, last: int, start: int, is_call: bool) -> int:
        """Returns the offset after the first end token that follows the marker `last`."""
        template, following = self._rendering.template, last + 1
        start = max(start, self._markers[last].at) if last >= 0 else start
        while following in self._rendering.markers_of_turn.get(number, ()):
            following += 1
        pattern = template.end_of_call if is_call else template.end_of_answer
        if found := pattern.search(self.text, start, self._offset(following)):
            return found.end()
        if number == len(self._rendering.turns) - 1:
            self.text = self.text.rstrip() + (template.call_end if is_call else template.end)
            return len(self.text)
        # No token ends the turn, so it runs to the next turn's header or to the end of its line.
        start = max(start, self._offset(following - 1))
        line = self.text[start : self._offset(following)].partition("\n")[0]
        return start + len(line.rstrip().removesuffix(template.before_user.rstrip()))

    def _offset(self, index: int) -> int:
        return self._markers[index].at if index < len(self._markers) else len(self._rendering.text)

    def _add_masked_parts(self, number: int) -> None:
        parts = parts_for(self._rendering.template, self._rendering.turns[number])
        for item, (text, masked) in enumerate(parts):
            if masked and text.strip():
                origin, kept = self._locate_part(number, item, text)
                for found in masked:
                    start, stop = max(found.start, kept.start), min(found.stop, kept.stop)
                    self.masked += [range(origin + start, origin + stop)] if start < stop else []

    def _locate_part(self, number: int, item: int, text: str) -> tuple[int, range]:
        """Returns the offset of a part's first character, and those that were not trimmed off."""
        for index in self._rendering.markers_of_turn.get(number, ()):
            piece = self._rendering.piece_at(index)
            if (piece.field, piece.item) == ("content", item):
                origin = self._markers[index].at - piece.characters.start
                starts, stops = (0, len(text) - len(text.lstrip())), (len(text), len(text.rstrip()))
                for start, stop in product(starts, stops):
                    if self.text.startswith(text[start:stop], origin + start):
                        return origin, range(start, stop)
                break
        raise _cannot_locate(number)


@lru_cache(maxsize=256)
def _shared_header(gap: str, prompt: str) -> int:
    """Returns the offset in `gap` after the longest text that it shares with the prompt.

    A prompt may have a tag that this turn lacks, such as <think>. Half a tag is not shared.
    """
    found = SequenceMatcher(None, gap, prompt, autojunk=False).find_longest_match()
    return len(re.sub(r"<[^>]*$", "", gap[: found.a + found.size]))


def _cannot_locate(number: int) -> UserError:
    return UserError(
        f"the chat template rewrites the text around turn {number + 1}, so its targets cannot be "
        "located. Give this row as input_ids and labels."
    )
