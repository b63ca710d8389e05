"""Text to token ids: with the model's tokenizer, or as bytes for a model that has none."""

import hashlib
from pathlib import Path
from typing import Any, Protocol

from strategies import UserError

TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json")


class Tokenizer(Protocol):
    identity: str
    """Differs between tokenizers that give different ids."""

    def encode(self, texts: list[str]) -> list[list[int]]:
        """Each document with the tokens that open and end one."""

    def save(self, folder: Path) -> None: ...


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).exists() for name in TOKENIZER_FILES)


def load_tokenizer(folder: Path | None) -> Tokenizer:
    if folder and has_tokenizer(folder):
        return ModelTokenizer(folder)
    return ByteTokenizer()


class ByteTokenizer:
    """Ids 0 to 255 are the bytes of UTF-8. Three special tokens follow."""

    BOS, EOS, PAD, SIZE = 256, 257, 258, 259
    identity = "bytes"

    def encode(self, texts: list[str]) -> list[list[int]]:
        return [[self.BOS, *text.encode(), self.EOS] for text in texts]

    def save(self, folder: Path) -> None:
        """As a tokenizer that `AutoTokenizer` loads, and that gives the same ids."""
        from tokenizers import Tokenizer, decoders, models, processors
        from transformers import PreTrainedTokenizerFast

        vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)}
        core = Tokenizer(models.BPE(vocabulary, merges=[], byte_fallback=True))
        core.add_special_tokens(["<s>", "</s>", "<pad>"])
        core.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
        core.post_processor = processors.TemplateProcessing(
            single="<s> $A", special_tokens=[("<s>", self.BOS)]
        )
        PreTrainedTokenizerFast(
            tokenizer_object=core,
            bos_token="<s>",
            eos_token="</s>",
            pad_token="<pad>",
            split_special_tokens=True,
        ).save_pretrained(folder)


class ModelTokenizer:
    def __init__(self, folder: Path) -> None:
        from transformers import AutoTokenizer

        try:
            self._tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # the tokenizers library raises the bare class
            raise UserError(f"Cannot load the tokenizer in {folder}: {error}") from None
        files = [folder / name for name in TOKENIZER_FILES if (folder / name).exists()]
        self.identity = hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()

    def encode(self, texts: list[str]) -> list[list[int]]:
        rows = self._tokenizer(texts, verbose=False)["input_ids"] if texts else []
        end = self._tokenizer.eos_token_id
        return [ids if end is None or ids[-1:] == [end] else [*ids, end] for ids in rows]

    def save(self, folder: Path) -> None:
        self._tokenizer.save_pretrained(folder)
