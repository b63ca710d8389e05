"""This module finds a conversation's targets as versions 1 and 2 did.

They put markers around the turns that are not the assistant's, and took targets from the gaps.
"""

import re
from collections.abc import Iterable
from os.path import commonprefix
from typing import Any

from orchestrator.data.records.token_rows import TokenizedDocument
from orchestrator.data.released.rows import Chat
from orchestrator.data.templates.chat import template_source
from orchestrator.data.templates.template import Message, render
from strategies import IGNORE_INDEX

MARKER = re.compile("\ufdd0([0-9]+)\ufdd1")


class ReleasedTemplate:
    def __init__(self, tokenizer: Any, stop_ids: Iterable[int]) -> None:
        self._tokenizer = tokenizer
        self._prompt_after_user: str | None = None  # The first row's prompt served for all rows.
        roles = enumerate(("user", "assistant", "user"))
        turns = [_mark({"role": role, "content": "."}, number) for number, role in roles]
        self._before_user = MARKER.split(self._render(turns))[-5]
        after_last = self._first_special(MARKER.split(self._render(turns[:2]))[-1])
        others = self._first_special(self._before_user), tokenizer.eos_token
        self._end: str = after_last or others[0] or others[1] or ""
        self._ends = set(filter(None, (self._end, *others, *map(tokenizer.decode, stop_ids))))

    def encode(self, chat: Chat) -> TokenizedDocument:
        text, spans = self._render_with_targets(chat)
        options = {"add_special_tokens": False, "split_special_tokens": False, "verbose": False}
        found = self._tokenizer(text, return_offsets_mapping=True, **options)
        ids, labels = found["input_ids"], []
        for token, (start, stop) in zip(ids, found["offset_mapping"], strict=True):
            while spans and spans[0].stop <= start:
                spans.pop(0)
            labels.append(token if spans and stop > spans[0].start else IGNORE_INDEX)
        return TokenizedDocument(ids, labels)

    def _render_with_targets(self, chat: Chat) -> tuple[str, list[range]]:
        messages, target_turns, tools, _ = chat
        marked = [m if m["role"] == "assistant" else _mark(m, n) for n, m in enumerate(messages)]
        parts = MARKER.split(self._render(marked, tools))
        text, gaps, start = "".join(parts[::2]), {}, len(parts[0])
        for number, between in zip(parts[1::2], parts[2::2], strict=True):
            gaps[int(number)], start = range(start, start + len(between)), start + len(between)
        spans = []
        others = [n for n, message in enumerate(messages) if message["role"] != "assistant"]
        for before, after in zip(others, [*others[1:], len(messages)], strict=False):
            if target_turns.intersection(range(before + 1, after)):
                begin = self._start(text, gaps[before], marked[: before + 1], tools)
                if (end := self._stop(text, begin, gaps[before].stop)) is None:
                    text = text.rstrip() + self._end
                spans.append(range(begin, end or len(text)))
        return text, sorted(spans, key=lambda span: span.start)

    def _start(self, text: str, gap: range, earlier: list[Message], tools: Any) -> int:
        after_user = earlier[-1]["role"] == "user"
        prompt = self._prompt_after_user if after_user else None
        if prompt is None:
            prompt = MARKER.split(self._render(earlier, tools, prompting=True))[-1].lstrip()
            if after_user:
                self._prompt_after_user = prompt
        rest = text[gap.start : gap.stop].lstrip()
        common = commonprefix([rest, prompt])  # noqa: RUF071
        if common != prompt:
            common = re.sub(r"<[^>]*$", "", common)
        return gap.stop - len(rest) + len(common)

    def _stop(self, text: str, begin: int, stop: int) -> int | None:
        found = [(text.rfind(token, begin, stop), token) for token in self._ends]
        ends = [at + len(token) for at, token in found if at >= 0]
        if ends or stop == len(text):
            return max(ends, default=None)
        return begin + len(text[begin:stop].rstrip().removesuffix(self._before_user.rstrip()))

    def _first_special(self, text: str) -> str | None:
        added = [token for token in self._tokenizer.get_added_vocab() if token.strip()]
        return min((token for token in added if token in text), key=text.index, default=None)

    def _render(self, messages: list[Message], tools: Any = None, prompting: bool = False) -> str:
        source = template_source(self._tokenizer, tools)
        return render(self._tokenizer, source, messages, {"tools": tools}, prompting)


def _mark(message: Message, number: int) -> Message:
    content, mark = message["content"], f"\ufdd0{number}\ufdd1"
    core = content.strip()
    before, _, after = content.partition(core) if core else ("", "", content)
    return message | {"content": before + mark + core + mark + after}
