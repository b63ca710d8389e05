"""Applying a chat template, and finding the assistant's turns in what it gives.

Few templates mark those turns, and some rewrite them. So the *other* turns are marked, in a second
rendering, and targets are looked for only between the marks. No user's token can become one.
"""

import re
from collections.abc import Iterable
from datetime import date
from os.path import commonprefix
from typing import Any

from orchestrator.data.conversation import Conversation, Message
from strategies import IGNORED, UserError

PLAIN = (
    "{{ bos_token or '' }}{% for m in messages %}{{ m.role | capitalize }}: {{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}"
    "{{ eos_token if m.role == 'assistant' and eos_token }}{{ '\\n' }}{% endfor %}"
    "{{ 'Assistant:' if add_generation_prompt }}"
)
"""For a model that has no template."""
TODAY = date(2025, 1, 1)
"""For templates that ask. The real date would make other tokens each day."""
DATE_FIELDS = {
    code: TODAY.strftime(code)
    for letter in "aAbBcCdDeFGhHIjmMpRSTuUVwWxXyYzZ"
    for code in (f"%{letter}", f"%-{letter}")
}
FIXED_DATE = (
    "{% macro strftime_now(format) %}{% set found = namespace(text=format) %}"
    "{% for code, field in date_fields.items() %}"
    "{% set found.text = found.text.replace(code, field) %}{% endfor %}"
    "{{ found.text }}{% endmacro %}\n"
)
"""This goes before a template that asks for the date, and hides the `strftime_now` of
`transformers`. It is written in Jinja because a template can be given data, but no function."""
MARK = re.compile("\ufdd0([0-9]+)\ufdd1")


class Template:
    def __init__(self, tokenizer: Any, stops: Iterable[int] = ()) -> None:
        """`stops` are the tokens at which the model's generation config ends a reply."""
        if not getattr(tokenizer, "is_fast", False):
            raise UserError(
                f"{type(tokenizer).__name__} does not say where each token stands, so the answers "
                "cannot be found. Set model.tokenizer to one with a tokenizer.json, or give rows "
                "of input_ids and labels."
            )
        self._tokenizer = tokenizer
        self._opener_after_user: str | None = None
        turns = [{"role": role, "content": "."} for role in ("user", "assistant", "user")]
        turns = [_marked(turn, number) for number, turn in enumerate(turns)]
        after_last = MARK.split(self._render(turns[:2]))[-1]
        self._before_user = MARK.split(self._render(turns))[-5]
        end = self._first_special(after_last) or self._first_special(self._before_user)
        self.end: str = end or tokenizer.eos_token or ""
        """The token that ends the assistant's turn."""
        others = self._first_special(self._before_user), tokenizer.eos_token
        self._ends = set(filter(None, (self.end, *others, *map(tokenizer.decode, stops))))

    def encode(self, conversation: Conversation) -> tuple[list[int], list[int]]:
        """Ids, and labels that are not shifted."""
        text, spans = self._with_targets(conversation)
        # The template writes the opening token itself.
        found = self._tokenizer(
            text,
            add_special_tokens=False,
            split_special_tokens=False,
            return_offsets_mapping=True,
            verbose=False,
        )
        ids, labels = found["input_ids"], []
        for token, (start, stop) in zip(ids, found["offset_mapping"], strict=True):
            while spans and spans[0].stop <= start:
                spans.pop(0)
            labels.append(token if spans and stop > spans[0].start else IGNORED)
        return ids, labels

    def loses_something(self, conversation: Conversation) -> bool:
        """Whether the template leaves out the tools, or the last answer's reasoning."""
        messages, _, tools = conversation
        thought, has_one, _ = messages[-1]["content"].partition("</think>")
        if not tools and not has_one:
            return False
        text = self._render(messages, tools)
        if tools and text == self._render(messages):
            return True
        return bool(has_one) and thought.replace("<think>", "").strip() not in text

    def _with_targets(self, conversation: Conversation) -> tuple[str, list[range]]:
        messages, taught, tools = conversation
        marked = [m if m["role"] == "assistant" else _marked(m, n) for n, m in enumerate(messages)]
        text, parts = self._render(messages, tools), MARK.split(self._render(marked, tools))
        if "".join(parts[::2]) != text:
            raise UserError(
                "the chat template rewrites a turn that is not the assistant's, so the targets "
                "cannot be told apart. Give this row as input_ids and labels."
            )
        gaps, start = {}, len(parts[0])  # by message: from its end to the next mark
        for number, gap in zip(parts[1::2], parts[2::2], strict=True):
            gaps[int(number)], start = range(start, start + len(gap)), start + len(gap)

        spans = []
        others = [n for n, message in enumerate(messages) if message["role"] != "assistant"]
        for before, after in zip(others, [*others[1:], len(messages)], strict=False):
            if before not in gaps:
                raise UserError(
                    f"the chat template leaves out its {messages[before]['role']} turn. "
                    "Put that text into a user's turn, or set model.tokenizer to another."
                )
            if taught.intersection(range(before + 1, after)):
                if any(messages[n].get("weight") == 0 for n in range(before + 1, after)):
                    raise UserError("assistant turns that follow each other must have one weight.")
                gap = gaps[before]
                begin = self._past_opener(text, gap, marked[: before + 1], tools)
                if (end := self._end_of_turn(text, begin, gap.stop)) is None:
                    text = text.rstrip() + self.end
                spans.append(range(begin, end or len(text)))
                _check_calls(messages[before + 1 : after], text[begin : spans[-1].stop])
        return text, sorted(spans, key=lambda span: span.start)

    def _past_opener(self, text: str, gap: range, earlier: list[Message], tools: Any) -> int:
        """What a prompt for generation ends with is given to the model, and so is no target."""
        after_user = earlier[-1]["role"] == "user"
        opener = self._opener_after_user if after_user else None
        if opener is None:
            opener = MARK.split(self._render(earlier, tools, prompting=True))[-1].lstrip()
            self._opener_after_user = opener if after_user else self._opener_after_user
        rest = text[gap.start : gap.stop].lstrip()
        common = commonprefix([rest, opener])  # noqa: RUF071
        if common != opener:  # it goes on, as with <think>: a part of that is only chance
            common = re.sub(r"<[^>]*$", "", common)
        return gap.stop - len(rest) + len(common)

    def _end_of_turn(self, text: str, begin: int, stop: int) -> int | None:
        """None where the conversation ends with nothing that would stop the model."""
        ends = [at + len(end) for end in self._ends if (at := text.rfind(end, begin, stop)) >= 0]
        if ends or stop == len(text):
            return max(ends, default=None)
        return begin + len(text[begin:stop].rstrip().removesuffix(self._before_user.rstrip()))

    def _first_special(self, text: str) -> str | None:
        added = [token for token in self._tokenizer.get_added_vocab() if token.strip()]
        return min((t for t in added if t in text), key=text.index, default=None)

    def _render(self, messages: list[Message], tools: Any = None, prompting: bool = False) -> str:
        try:
            template = PLAIN
            if self._tokenizer.chat_template:
                template = self._tokenizer.get_chat_template(tools=tools)
            dated = {"date_fields": DATE_FIELDS} if "strftime_now" in template else {}
            return self._tokenizer.apply_chat_template(
                messages,
                tools=tools,
                chat_template=FIXED_DATE + template if dated else template,
                add_generation_prompt=prompting,
                tokenize=False,
                **dated,
            )
        except Exception as error:  # a template may raise anything
            raise UserError(f"the chat template refuses it: {error}") from None


def _marked(message: Message, number: int) -> Message:
    """The marks go inside any white space, which a template may trim."""
    content, mark = message["content"], f"\ufdd0{number}\ufdd1"
    before, core, after = (
        content.partition(content.strip()) if content.strip() else ("", "", content)
    )
    return message | {"content": before + mark + core + mark + after}


def _check_calls(turns: list[Message], rendered: str) -> None:
    for call in (call for turn in turns for call in turn.get("tool_calls", ())):
        if call["function"]["name"] not in rendered:
            raise UserError(
                "the chat template leaves out tool calls. Set model.tokenizer to one whose "
                "template has them, or write the call in the turn's content."
            )
