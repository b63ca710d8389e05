"""This module judges the tokens and targets of a conversation, by `apply_chat_template` alone.

It shares no code with the encoder. Every field of a `Case` holds a different word, so a search for
that word shows whether and where the template put the field.
"""

import json
import re
from datetime import datetime
from itertools import groupby, product
from unittest import mock

from orchestrator.data.encoder import Encoder
from orchestrator.data.records import dropped
from orchestrator.data.records.rows import Record
from orchestrator.data.tokenizer import ByteTokenizer, load_tokenizer
from orchestrator.data.version import VERSION
from strategies import UserError
from tests.support.conversations import arguments_as_text, make_case

SPECIAL_TOKEN = re.compile(
    r"<\|[\w\"]+\|?>|<\w+\|>|<\uff5c[^<>]+\uff5c>|<\w+_of_\w+>|\[/?[A-Z_]{4,}\]"
    r"|</?(?:think|tool_call|tool_response)>"
)


def tokenizer_for(template, folder):
    """Returns a tokenizer of bytes and of the template's special tokens, with no stop tokens."""
    tokenizer = ByteTokenizer().hf_tokenizer
    tokenizer.add_tokens(sorted(set(SPECIAL_TOKEN.findall(str(template)))), special_tokens=True)
    tokenizer.chat_template = template
    tokenizer.split_special_tokens = tokenizer.init_kwargs["split_special_tokens"] = False
    tokenizer.save_pretrained(folder)
    return load_tokenizer(folder)


def encode(tokenizer, row, version=VERSION, seq_len=2**16):
    encoder = Encoder(tokenizer, len(tokenizer.hf_tokenizer), seq_len, "text", version)
    return encoder([Record("line 1", json.dumps(row), 0)])


def targets_of(tokenizer, encoded):
    runs = groupby(encoded.tokens[:, 1].tolist(), lambda label: label != -100)
    return [tokenizer.hf_tokenizer.decode(list(run)) for is_target, run in runs if is_target]


class Judge:
    def __init__(self, tokenizer):
        self.tokenizer, self.hf = tokenizer, tokenizer.hf_tokenizer
        self.specials = sorted(token for token in self.hf.get_added_vocab() if token.strip())
        self.special = "|".join(map(re.escape, sorted(self.specials, key=len, reverse=True)))

    def verdict(self, forms, seed=0):
        """Returns "trained", "counted" or "refused" if that is right. Otherwise it says why not."""
        case = make_case(forms, seed, self.specials)
        with mock.patch("transformers.utils.chat_template_utils.datetime") as clock:
            clock.now.return_value = datetime(2025, 1, 1)
            messages, text = self._reference(case)
            expected = text and self._targets(case, messages, text)
        lost = [word for word in case.words if word.text not in text]
        try:
            encoded = encode(self.tokenizer, case.row)
        except UserError as error:
            is_due = not text or any(self._is_essential(case, word, text) for word in lost)
            return "refused" if is_due else f"wrong: a valid row is refused: {error}"
        if not text or any(self._is_essential(case, word, text) for word in lost):
            return "wrong: the template refuses the row or loses a turn or a call, but it trains"
        if encoded.tokens[:, 0].tolist() != self.hf.encode(text, add_special_tokens=False):
            return f"wrong: {self.hf.decode(encoded.tokens[:, 0])!r} is not {text!r}"
        found = targets_of(self.tokenizer, encoded)
        if _squeezed(found) != _squeezed(expected):
            return f"wrong: the targets are {found}, and not {expected}"
        if (marked := self._marked_by_template(case, messages)) not in (None, _squeezed(found)):
            return f"wrong: the targets are {found}, but the template marks {marked!r}"
        names = {key.removeprefix(dropped.FIELD) for key in encoded.counts if dropped.FIELD in key}
        if silent := [w.field for w in lost if not any(w.field in name for name in names)]:
            return f"wrong: {silent[0]} is left out, and only {sorted(names)} are counted"
        names = {name for name in names if not re.search(r"(\b|_)id\b|enable_thinking", name)}
        if false := [name for name in names if not any(word.field in name for word in lost)]:
            return f"wrong: {false[0]} is counted, but it is in the text"
        return "counted" if lost else "trained"

    def _render(self, case, messages, **options):
        try:
            return self.hf.apply_chat_template(
                messages, **case.variables, **{"tokenize": False} | options
            )
        except Exception:
            return ""

    def _reference(self, case):
        """Returns the first spelling of the messages that loses the fewest words, and its text."""
        best, fewest = (case.messages, ""), len(case.words) + 1
        for changes in product((None, _results_as_text), (None, _calls_as_text), PARTS_SPELLINGS):
            messages = case.messages
            for change in filter(None, changes):
                messages = list(map(change, messages))
            text = self._render(case, messages)
            lost = sum(word.text not in text for word in case.words)
            # A template that prints a list of parts or the arguments as Python does not take them.
            is_garbled = re.search(r"""["']text["']: ["']\S{0,3}w\d{3}w and|\{'at': """, text)
            if text and lost < fewest and not is_garbled:
                best, fewest = (messages, text), lost
            if not fewest:
                break
        return best

    def _is_essential(self, case, word, text):
        """Returns whether the word is a call's name, or its whole turn is missing."""
        if word.field != "content":
            return word.field == "call"
        turn = [w for w in case.words if w.turn == word.turn and w.field != "name"]
        return not any(w.text in text for w in turn)

    def _targets(self, case, messages, text):
        expected = []
        for turn in case.targets:
            own = [w.text for w in case.words if w.turn == turn and w.field != "name"]
            own = sorted((word for word in own if word in text), key=text.index)
            if not own:
                continue
            prompt = self._render(case, messages[:turn], add_generation_prompt=True)
            shared = [w.text for w in case.words if w.text in prompt and w.text in text]
            anchor = max(shared, key=prompt.rindex, default="")
            start = self._after_prompt(prompt, text, anchor)
            results = [w.text for w in case.words if w.turn == turn + 1 and w.text in text]
            alone = messages[turn]
            if results and text.index(results[0]) < text.index(own[-1]):
                # The template moved the text beside a call behind the call's result.
                late = [word for word in own if text.index(word) > text.index(results[0])]
                own, alone = [w for w in own if w not in late], alone | {"content": ""}
                lead = re.split(self.special, text[: text.index(late[0])])[-1]
                moved = [lead + re.search(rf"(?s){late[0]}.*?({self.special})", text)[0]]
            else:
                moved = []
            ending = self._render(case, [*messages[:turn], alone]).rpartition(own[-1])[2].rstrip()
            # An EOS token after the turn's own end token closes the document, and not the turn.
            ending = re.sub(rf"({self.special})\s+{re.escape(self.hf.eos_token)}$", r"\1", ending)
            rest = text[(after := text.rindex(own[-1]) + len(own[-1])) :]
            if not rest.startswith(ending) or not re.search(self.special, ending):
                ending = re.match(rf"(?s).*?({self.special})", rest)[0]
            expected += [text[start : after + len(ending)], *moved]
        return expected

    def _after_prompt(self, prompt, text, anchor):
        """Returns how far the text follows the prompt, from the last word that they share."""
        symbol, start = re.compile(rf"{self.special}|\S"), text.rindex(anchor) if anchor else 0
        asked = symbol.findall(prompt, prompt.rindex(anchor) if anchor else 0)
        for wanted, found in zip(asked, symbol.finditer(text, start), strict=False):
            if found[0] != wanted:
                break
            start = found.end()
        return start

    def _marked_by_template(self, case, messages):
        """Returns the targets by the template's own `{% generation %}`, if those apply."""
        answers = [n for n, message in enumerate(messages) if message["role"] == "assistant"]
        source = self.hf.get_chat_template(tools=case.variables.get("tools"))
        if answers != case.targets or "endgeneration" not in source:
            return None
        found = self._render(case, messages, tokenize=True, return_assistant_tokens_mask=True)
        pairs = zip(found["input_ids"], found["assistant_masks"], strict=True)
        return _squeezed([self.hf.decode([token for token, is_target in pairs if is_target])])


def _squeezed(texts):
    """Leaves out whitespace, which a token may share between a header and an answer."""
    return "".join("".join(texts).split())


def _is_parts(content):
    return isinstance(content, list) and "type" in content[0]


def _results_as_text(message):
    is_object = message["role"] == "tool" and not isinstance(message["content"], str)
    return message | {"content": json.dumps(message["content"])} if is_object else message


def _calls_as_text(message):
    calls = message.get("tool_calls")
    return message | {"tool_calls": arguments_as_text(calls)} if calls else message


def _parts_joined(roles):
    def change(message):
        if message["role"] not in roles or not _is_parts(message["content"]):
            return message
        return message | {"content": "".join(part["text"] for part in message["content"])}

    return change


def _text_as_parts(message):
    parts = [{"type": "text", "text": message["content"]}]
    return message | {"content": parts} if isinstance(message["content"], str) else message


PARTS_SPELLINGS = (
    None,
    _parts_joined({"system"}),
    _parts_joined({"system", "user", "assistant"}),
    _text_as_parts,
)
