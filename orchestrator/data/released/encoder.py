"""This module tokenises records as versions 1 and 2 did."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import lru_cache

from orchestrator.data.records.rows import Record, TextChunk
from orchestrator.data.records.token_rows import TokenizedDocument
from orchestrator.data.released.chat import ReleasedTemplate
from orchestrator.data.released.rows import Chat, document
from orchestrator.data.tokenizer import ModelTokenizer, Tokenizer
from strategies import IGNORE_INDEX


def encode_released(
    records: Sequence[Record],
    tokenizer: Tokenizer,
    text_field: str,
    version: int,
    counts: Counter[str],
) -> Iterator[tuple[list[TokenizedDocument], bool, bool]]:
    """Yields each record's tokens, whether they close a document, and whether they are a chat."""
    documents = [document(record, text_field, version) for record in records]
    texts = iter(_encode(tokenizer, [d for d in documents if isinstance(d, TextChunk)]))
    for found in documents:
        if isinstance(found, TextChunk):
            yield [TokenizedDocument(ids := next(texts), ids)], found.closes, False
        elif isinstance(found, TokenizedDocument):
            yield [found], True, False
        elif found and found.target_turns:
            yield [_encode_chat(tokenizer, found, counts)], True, True
        else:
            yield [], True, False


def _encode_chat(tokenizer: Tokenizer, chat: Chat, counts: Counter[str]) -> TokenizedDocument:
    if chat.separator is None or tokenizer.chat_template:
        counts["conversations"] += 1
        return _template(tokenizer).encode(chat)
    *earlier, last = (message["content"] for message in chat.messages)
    text = TextChunk("\n\n".join(earlier) + chat.separator, closes=False)
    prompt, answer = _encode(tokenizer, [text, TextChunk(last, opens=False)])
    return TokenizedDocument(prompt + answer, [IGNORE_INDEX] * len(prompt) + answer)


@lru_cache(maxsize=1)
def _template(tokenizer: Tokenizer) -> ReleasedTemplate:
    return ReleasedTemplate(tokenizer.hf_tokenizer, tokenizer.stop_ids)


def _encode(tokenizer: Tokenizer, chunks: list[TextChunk]) -> list[list[int]]:
    """Keeps a second BOS token, and looks only at the last id to decide on the EOS token."""
    if not isinstance(tokenizer, ModelTokenizer):
        return tokenizer.encode(chunks)
    end, rows = tokenizer.hf_tokenizer.eos_token_id, tokenizer.encode_unclosed(chunks)
    for chunk, ids in zip(chunks, rows, strict=True):
        if chunk.closes and end is not None and ids[-1:] != [end]:
            ids.append(end)
        elif not chunk.closes and ids[-1:] == [end]:
            ids.pop()
    return rows
