"""This module turns text into token ids, with the model's tokenizer or as UTF-8 bytes."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from orchestrator.data.records.rows import TextChunk
from orchestrator.data.templates.chat import ChatTemplate
from strategies import UserError
from strategies.transformers_internals import only_calls_backend

TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json")
NO_TOKENIZER_MESSAGE = (
    "The model's folder has weights and no tokenizer, so text cannot be turned into the "
    "token ids that the model expects. Set model.tokenizer, or give rows of input_ids."
)


class Tokenizer(ABC):
    identity: str  # Two tokenizers that give different ids have different identities.
    hf_tokenizer: Any
    chat_template: Any = None
    stop_ids: Sequence[int] = ()  # The model's generation config ends a reply at these tokens.
    new_tokens: tuple[str, ...] = ()  # The tokenizer's files lack these tokens.
    has_other_template = False  # If true, `chat_template` is not the one in the tokenizer's files.
    warning = ""

    @abstractmethod
    def encode(self, chunks: Sequence[TextChunk]) -> list[list[int]]:
        """Returns each chunk's ids, with BOS if it opens a document and EOS if it closes one."""

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self.hf_tokenizer, self.stop_ids)

    def add_special_tokens(self, tokens: Sequence[str]) -> None:
        """Gives the tokens the next free ids. Text that spells a special token then becomes it."""
        from tokenizers import AddedToken

        added = [AddedToken(token, special=True, normalized=False) for token in tokens]
        self.hf_tokenizer.add_tokens(added, special_tokens=True)
        self.hf_tokenizer.split_special_tokens = False
        self.new_tokens = tuple(tokens)
        self.identity = json.dumps([self.identity, *tokens])

    def use_template(self, template: str | dict[str, str]) -> None:
        self.hf_tokenizer.chat_template = self.chat_template = template
        self.has_other_template = True

    def save(self, folder: Path) -> None:
        self.hf_tokenizer.save_pretrained(folder)


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).exists() for name in TOKENIZER_FILES)


def load_tokenizer(folder: Path | None, *, trust_remote_code: bool = False) -> Tokenizer:
    if folder and has_tokenizer(folder):
        return ModelTokenizer(folder, trust_remote_code)
    return ByteTokenizer()


class ByteTokenizer(Tokenizer):
    """This tokenizer serves new models that have none. Ids 0 to 255 are the bytes of UTF-8."""

    BOS, EOS, PAD, SIZE = 256, 257, 258, 259
    identity = "bytes"

    def encode(self, chunks: Sequence[TextChunk]) -> list[list[int]]:
        return [
            [*([self.BOS] if opens else []), *self._ids(text), *([self.EOS] if closes else [])]
            for text, opens, closes in chunks
        ]

    def _ids(self, text: str) -> Sequence[int]:
        if self.identity == ByteTokenizer.identity:
            return text.encode()
        return self.hf_tokenizer.encode(text, add_special_tokens=False)

    @cached_property
    def hf_tokenizer(self) -> Any:
        from tokenizers import Tokenizer, decoders, models, processors
        from transformers import PreTrainedTokenizerFast

        vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)}
        backend = Tokenizer(models.BPE(vocabulary, merges=[], byte_fallback=True))
        backend.add_special_tokens(["<s>", "</s>", "<pad>"])
        backend.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
        backend.post_processor = processors.TemplateProcessing(
            single="<s> $A", special_tokens=[("<s>", self.BOS)]
        )
        names = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
        return PreTrainedTokenizerFast(tokenizer_object=backend, split_special_tokens=True, **names)


class NoTokenizer(Tokenizer):
    identity = "none"

    def encode(self, chunks: Sequence[TextChunk]) -> list[list[int]]:
        if chunks:
            raise UserError(NO_TOKENIZER_MESSAGE)
        return []

    @property
    def template(self) -> ChatTemplate:
        raise UserError(NO_TOKENIZER_MESSAGE)


class ModelTokenizer(Tokenizer):
    def __init__(self, folder: Path, trust_remote_code: bool) -> None:
        from transformers import AutoTokenizer

        generation = folder / "generation_config.json"
        try:
            self.hf_tokenizer = AutoTokenizer.from_pretrained(
                folder, trust_remote_code=trust_remote_code
            )
            settings = json.loads(generation.read_bytes()) if generation.exists() else {}
            stop_ids = settings.get("eos_token_id")
        except Exception as error:  # The tokenizers library raises a plain Exception.
            raise UserError(
                f"Cannot load the tokenizer in {folder}: {error}\n"
                "Check its files, or set model.tokenizer to another tokenizer."
            ) from None
        files = [folder / name for name in TOKENIZER_FILES if (folder / name).exists()]
        self.identity = hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()
        self.chat_template = self.hf_tokenizer.chat_template
        self.stop_ids = [stop_ids] if type(stop_ids) is int else stop_ids or []
        if getattr(self.hf_tokenizer, "fix_mistral_regex", None) is False:
            self.warning = (
                "transformers suspects this Mistral tokenizer of splitting text wrongly. For a new "
                'run, put "fix_mistral_regex": true in its tokenizer_config.json'
            )

    def encode(self, chunks: Sequence[TextChunk]) -> list[list[int]]:
        """A text that already has its BOS or its EOS token does not get a second one."""
        tokenizer, rows = self.hf_tokenizer, self.encode_unclosed(chunks)
        begin, end = tokenizer.bos_token_id, tokenizer.eos_token_id
        for (text, opens, closes), ids in zip(chunks, rows, strict=True):
            if opens and self._adds_eos:
                ids.pop()
            if opens and ids[:2] == [begin, begin]:
                del ids[0]
            if closes and end is not None:
                has_end = end in ids[-4:] and text.rstrip().endswith(tokenizer.eos_token)
                ids += [] if has_end else [end]
        return rows

    def encode_unclosed(self, chunks: Sequence[TextChunk]) -> list[list[int]]:
        """Returns each chunk's ids. Only an opening one has the tokens that the tokenizer adds."""
        texts = [chunk.text for chunk in chunks if chunk.opens]
        opening = iter(self._encode_texts(texts) if texts else [])
        return [
            next(opening) if chunk.opens else self._encode_continuation(chunk.text)
            for chunk in chunks
        ]

    @cached_property
    def _adds_eos(self) -> bool:
        found = self.hf_tokenizer("a", return_special_tokens_mask=True)
        last = found["input_ids"][-1:], found["special_tokens_mask"][-1:]
        return last == ([self.hf_tokenizer.eos_token_id], [1])

    def _encode_texts(self, texts: list[str]) -> list[list[int]]:
        """Calls the Rust backend directly for speed. The first, normal call configures it."""
        if not only_calls_backend(self.hf_tokenizer):
            return self.hf_tokenizer(texts, verbose=False)["input_ids"]
        first = self.hf_tokenizer(texts[0], verbose=False)["input_ids"]
        rest = self.hf_tokenizer.backend_tokenizer.encode_batch_fast(texts[1:])
        return [first, *(encoding.ids for encoding in rest)]

    def _encode_continuation(self, text: str) -> list[int]:
        """Encodes the text after a dummy newline, as some tokenizers add a space at the start."""
        encode = partial(self.hf_tokenizer, add_special_tokens=False, verbose=False)
        lead, joined = encode(["\n", "\n" + text])["input_ids"]
        if joined[: len(lead)] == lead:
            return joined[len(lead) :]
        return encode(text)["input_ids"]
