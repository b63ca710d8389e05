"""Text to token ids: with the model's tokenizer, or as bytes for a model that has none."""

import copy
import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

from orchestrator.data.chat import PLAIN, Template
from orchestrator.data.rows import Piece
from strategies import UserError

TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json")


class Tokenizer(ABC):
    identity: str
    """Differs between tokenizers that give different ids."""
    library: Any
    """As `transformers` has it."""
    own_template: Any = None
    stops: Sequence[int] = ()
    warning = ""

    @abstractmethod
    def encode(self, pieces: Sequence[Piece]) -> list[list[int]]:
        """With the tokens that open and end a document, where a piece does that."""

    @cached_property
    def template(self) -> Template:
        return Template(self.library, self.stops)

    def save(self, folder: Path, *, for_chat: bool = False) -> None:
        library = copy.deepcopy(self.library)
        if for_chat:
            library.chat_template, library.split_special_tokens = self.own_template or PLAIN, False
            library.init_kwargs["split_special_tokens"] = False
        library.save_pretrained(folder)


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).exists() for name in TOKENIZER_FILES)


def load_tokenizer(folder: Path | None, *, trust_remote_code: bool = False) -> Tokenizer:
    if folder and has_tokenizer(folder):
        return ModelTokenizer(folder, trust_remote_code)
    return ByteTokenizer()


class ByteTokenizer(Tokenizer):
    """Ids 0 to 255 are the bytes of UTF-8. Three special tokens follow."""

    BOS, EOS, PAD, SIZE = 256, 257, 258, 259
    identity = "bytes"

    def encode(self, pieces: Sequence[Piece]) -> list[list[int]]:
        return [[self.BOS] * p.opens + [*p.text.encode()] + [self.EOS] * p.closes for p in pieces]

    @cached_property
    def library(self) -> Any:
        from tokenizers import Tokenizer, decoders, models, processors
        from transformers import PreTrainedTokenizerFast

        vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)}
        core = Tokenizer(models.BPE(vocabulary, merges=[], byte_fallback=True))
        core.add_special_tokens(["<s>", "</s>", "<pad>"])
        core.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
        core.post_processor = processors.TemplateProcessing(
            single="<s> $A", special_tokens=[("<s>", self.BOS)]
        )
        return PreTrainedTokenizerFast(
            tokenizer_object=core,
            bos_token="<s>",
            eos_token="</s>",
            pad_token="<pad>",
            split_special_tokens=True,
        )


class NoTokenizer(Tokenizer):
    """For trained weights that came without theirs. They can take rows of ids."""

    identity = "none"

    def encode(self, pieces: Sequence[Piece]) -> list[list[int]]:
        if pieces:
            self._refuse()
        return []

    @property
    def template(self) -> Template:
        self._refuse()

    def save(self, folder: Path, *, for_chat: bool = False) -> None:
        return

    def _refuse(self) -> NoReturn:
        raise UserError(
            "The model's folder has weights and no tokenizer, so text cannot become the ids that "
            "they were trained on. Set model.tokenizer, or give rows of input_ids."
        )


class ModelTokenizer(Tokenizer):
    def __init__(self, folder: Path, trust_remote_code: bool) -> None:
        from transformers import AutoTokenizer

        generation = folder / "generation_config.json"
        try:
            self.library = AutoTokenizer.from_pretrained(
                folder, trust_remote_code=trust_remote_code
            )
            stops = generation.exists() and json.loads(generation.read_bytes()).get("eos_token_id")
        except Exception as error:  # the tokenizers library raises the bare class
            raise UserError(f"Cannot load the tokenizer in {folder}: {error}") from None
        files = [folder / name for name in TOKENIZER_FILES if (folder / name).exists()]
        self.identity = hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()
        self.own_template = self.library.chat_template
        self.stops = [stops] if type(stops) is int else stops or []
        if getattr(self.library, "fix_mistral_regex", None) is False:
            self.warning = (
                "transformers suspects this Mistral tokenizer of splitting text wrongly. For a new "
                'run, put "fix_mistral_regex": true in its tokenizer_config.json'
            )

    def encode(self, pieces: Sequence[Piece]) -> list[list[int]]:
        texts = [piece.text for piece in pieces if piece.opens]
        opening = iter(self._ids_of(texts) if texts else [])
        end, rows = self.library.eos_token_id, []
        for piece in pieces:
            ids = next(opening) if piece.opens else self._going_on(piece.text)
            if piece.closes and end is not None and ids[-1:] != [end]:
                ids.append(end)
            elif not piece.closes and ids[-1:] == [end]:  # some tokenizers add it themselves
                ids.pop()
            rows.append(ids)
        return rows

    def _ids_of(self, texts: list[str]) -> list[list[int]]:
        """With the first text, `transformers` sets its core up. The rest go straight there."""
        if not self._adds_nothing_to_its_core:
            return self.library(texts, verbose=False)["input_ids"]
        first = self.library(texts[0], verbose=False)["input_ids"]
        rest = self.library.backend_tokenizer.encode_batch_fast(texts[1:])
        return [first, *(encoding.ids for encoding in rest)]

    @cached_property
    def _adds_nothing_to_its_core(self) -> bool:
        from transformers import TokenizersBackend

        kind, steps = type(self.library), ("__call__", "_encode_plus")
        return all(getattr(kind, step) is getattr(TokenizersBackend, step) for step in steps)

    def _going_on(self, text: str) -> list[int]:
        """After a line's end, so that it does not gain the space that may open a text."""
        lead, joined = self.library(["\n", "\n" + text], add_special_tokens=False, verbose=False)[
            "input_ids"
        ]
        if joined[: len(lead)] == lead:
            return joined[len(lead) :]
        return self.library(text, add_special_tokens=False, verbose=False)["input_ids"]
