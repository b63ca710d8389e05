"""This module renders one chat template, and learns from small trials which forms it takes."""

import inspect
import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import date
from functools import cached_property
from os.path import commonprefix
from typing import Any

from strategies import UserError

FIXED_DATE = date(2025, 1, 1)
"""Templates are given this date. With the real date, the tokens would change every day."""
DATE_FIELDS = {
    code: FIXED_DATE.strftime(code)
    for letter in "aAbBcCdDeFGhHIjmMpRSTuUVwWxXyYzZ"
    for code in (f"%{letter}", f"%-{letter}")
}
FIXED_DATE_MACRO = (
    "{% macro strftime_now(format) %}{% set found = namespace(text=format) %}"
    "{% for code, field in date_fields.items() %}"
    "{% set found.text = found.text.replace(code, field) %}{% endfor %}"
    "{{ found.text }}{% endmacro %}\n"
)
"""This shadows `strftime_now` in Jinja, because a template can be passed data but no function."""
QUOTED_TAG = re.compile(r"""(?<=['"])(?:<[^\s'"\\]+>|\[/?[A-Z_]+\]|/[a-z_]+)(?=['"])""")

Message = dict[str, Any]
ASKED, ANSWERED, AGAIN, ARGUMENT, RESULT = (f"trial{letter}" for letter in "abcde")
TRIAL_FUNCTION: dict[str, Any] = {
    "name": "trialtool",
    "description": "A trial.",
    "parameters": {"type": "object", "properties": {"x": {"type": "string", "description": "."}}},
}


def render(
    tokenizer: Any,
    source: str,
    messages: list[Message],
    variables: dict[str, Any],
    prompting: bool = False,
) -> str:
    if "strftime_now" in source:
        source, variables = FIXED_DATE_MACRO + source, variables | {"date_fields": DATE_FIELDS}
    try:
        return tokenizer.apply_chat_template(
            messages,
            chat_template=source,
            add_generation_prompt=prompting,
            tokenize=False,
            **variables,
        )
    except Exception as error:  # A template can raise any type of exception.
        raise UserError(
            f"the chat template refuses the conversation ({error}). "
            "Correct the row, or choose another template with model.chat_template."
        ) from None


class Template:
    def __init__(self, tokenizer: Any, source: str, stop_ids: Iterable[int]) -> None:
        self._tokenizer, self._source = tokenizer, source
        self._stops = {*filter(None, (tokenizer.eos_token, *map(tokenizer.decode, stop_ids)))}
        self._specials = [token for token in tokenizer.get_added_vocab() if token.strip()]
        self._reserved = {"messages", "conversations"}
        self._reserved |= {*inspect.signature(tokenizer.apply_chat_template).parameters}
        self.tags = _any_of(QUOTED_TAG.findall(source))
        """The template may act on these in a turn's text, as many do on `</think>`."""

        answered = (("user", ASKED), ("assistant", ANSWERED))
        takes_text = self._try(_text_turns(answered))
        self.only_parts = not takes_text and bool(self._try(_text_turns(answered, as_parts=True)))
        dialogue = _text_turns((*answered, ("user", AGAIN)), as_parts=self.only_parts)
        after_last = self._try(dialogue[:2]).partition(ANSWERED)[2]
        self.example = self._try(dialogue) + self._try(dialogue[:2])
        """This text has the trial conversations. It is empty if the template refuses them."""
        self.before_user = self._try(dialogue).partition(ANSWERED)[2].partition(AGAIN)[0]
        shared = self._end_in(commonprefix([after_last, self.before_user]))  # noqa: RUF071
        end_of_last, end_of_earlier = self._end_in(after_last), self._end_in(self.before_user)
        self.end: str = shared or end_of_last or end_of_earlier or tokenizer.eos_token or ""
        """This token ends the assistant's last answer."""
        self._ends_last_turn = bool(end_of_last)
        self._answer_ends = self._stops | {*filter(None, (self.end, shared or end_of_earlier))}
        self.end_of_answer = _any_of(self._answer_ends)

    def render(
        self, messages: list[Message], variables: dict[str, Any], prompting: bool = False
    ) -> str:
        return render(self._tokenizer, self._source, messages, variables, prompting)

    def names(self, variable: str) -> bool:
        """Returns whether the template can read this variable. A row cannot set our own options."""
        is_free = variable in ("tools", "documents") or variable not in self._reserved
        return is_free and bool(re.search(rf"\b{re.escape(variable)}\b", self._source))

    @cached_property
    def call_end(self) -> str:
        """Returns the token that ends a turn of tool calls."""
        after_last = self._try(self._call_turns()).partition(ARGUMENT)[2]
        if not self._ends_last_turn:  # The token that opens the result also ends the call.
            before_result = self._try(self._call_turns(RESULT)).partition(ARGUMENT)[2]
            added = before_result.partition(RESULT)[0].removeprefix(after_last.rstrip())
            return self._end_in(added) or self.end
        if found := self.end_of_answer.search(after_last):
            return found[0]
        present = (token for token in self._specials if token in after_last)
        return max(present, key=after_last.rindex, default=self.end)

    @cached_property
    def end_of_call(self) -> re.Pattern[str]:
        return _any_of({*self._answer_ends, self.call_end} - {""})

    @cached_property
    def takes_argument_objects(self) -> bool:
        text = self._try(self._call_turns(arguments={"x": ARGUMENT}))
        return ARGUMENT in text and repr({"x": ARGUMENT}) not in text

    @cached_property
    def takes_results(self) -> list[bool]:
        """Returns whether the template renders a tool's result that is an object, and a list."""
        forms = {"x": RESULT}, [{"x": RESULT}]
        return [RESULT in self._try(self._call_turns(form)) for form in forms]

    @cached_property
    def takes_bare_tools(self) -> bool:
        turns = _text_turns([("user", ASKED)], as_parts=self.only_parts)
        return TRIAL_FUNCTION["name"] in self._try(turns, [TRIAL_FUNCTION])

    @cached_property
    def roles_with_parts(self) -> set[str]:
        """Returns the roles for which the template renders every part's text, and not its type."""
        found = set()
        for role in ("system", "user", "assistant"):
            roles = ["system", "user", "assistant"][role != "system" :]
            turns = _text_turns([(r, ASKED) for r in roles], as_parts=self.only_parts)
            turns[roles.index(role)]["content"] = text_parts([ANSWERED, AGAIN])
            if re.search(rf"{ANSWERED}\s*{AGAIN}", self._try(turns)):
                found.add(role)
        return found

    def _call_turns(self, result: Any = None, arguments: Any = None) -> list[Message]:
        as_text = f'{{"x": "{ARGUMENT}"}}'
        arguments = arguments or ({"x": ARGUMENT} if self.takes_argument_objects else as_text)
        call = wrapped({"name": TRIAL_FUNCTION["name"], "arguments": arguments})
        turns = _text_turns([("user", ASKED), ("assistant", "")], as_parts=self.only_parts)
        turns[1]["tool_calls"] = [call | {"id": "123456789"}]
        reply = {"role": "tool", "name": TRIAL_FUNCTION["name"], "tool_call_id": "123456789"}
        return [*turns, reply | {"content": result}] if result else turns

    def _try(self, messages: list[Message], tools: Any = None) -> str:
        """Renders a trial, with a system turn and tools if need be. Returns "" if it is refused."""
        system: list[Message] = [{"role": "system", "content": "."}]
        for given in (tools, tools or [wrapped(TRIAL_FUNCTION)]):
            for start in ([], system):
                with suppress(UserError):
                    if ASKED in (text := self.render([*start, *messages], {"tools": given})):
                        return text
        return ""

    def _end_in(self, text: str) -> str | None:
        """Returns the first token in the text that stops generation, or else the first special."""
        for tokens in (self._stops, self._specials):
            if present := [token for token in tokens if token in text]:
                return min(present, key=lambda token: (text.index(token), -len(token)))
        return None


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    choices = map(re.escape, sorted(set(texts), key=lambda text: (-len(text), text)))
    return re.compile(f"({'|'.join(choices) or '(?!)'})")


def wrapped(function: dict[str, Any]) -> dict[str, Any]:
    return {"type": "function", "function": function}


def text_parts(texts: Iterable[str]) -> list[dict[str, str]]:
    return [{"type": "text", "text": text} for text in texts]


def _text_turns(turns: Iterable[tuple[str, str]], as_parts: bool = False) -> list[Message]:
    return [{"role": role, "content": text_parts([t]) if as_parts else t} for role, t in turns]
