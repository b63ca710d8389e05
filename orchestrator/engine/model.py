"""Finding the model that a config names, and everything about it that is known before training."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from huggingface_hub.errors import GatedRepoError, RevisionNotFoundError
from huggingface_hub.utils import disable_progress_bars
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, logging

from orchestrator.config.schema import ModelConfig
from orchestrator.config.values import nearest
from orchestrator.data.tokenizer import (
    ByteTokenizer,
    NoTokenizer,
    Tokenizer,
    has_tokenizer,
    load_tokenizer,
)
from orchestrator.engine.own import own_config
from orchestrator.engine.remote_code import remote_config
from orchestrator.state.pretrained import SINGLE_FILE, Pretrained, has_weights, weight_files
from strategies import UserError
from strategies.check import Support

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
DTYPES["fp8"] = torch.bfloat16  # outside the products
SMALL_FILES = ["*.json", "*.model", "*.txt", "*.jinja", "*.tiktoken"]
OTHER_WEIGHTS = {".bin", ".pt", ".pth", ".ckpt", ".gguf", ".h5", ".msgpack", ".safetensors"}


@dataclass(frozen=True)
class Model:
    config: Any
    folder: Path | None
    pretrained: bool
    tokenizer: Tokenizer
    support: Support
    commit: str | None = None
    """Of a model from the Hub."""

    @property
    def text_config(self) -> Any:
        return self.config.get_text_config()

    @property
    def facts(self) -> dict[str, Any]:
        """What a run keeps to from its start, in run.json."""
        found = {"commit": self.commit, "only_ids": isinstance(self.tokenizer, NoTokenizer)}
        return {name: fact for name, fact in found.items() if fact}


def find_config(wanted: ModelConfig) -> Any:
    """The `transformers` config alone. Of a model on the Hub, nothing else is fetched."""
    return _read_config(wanted, _model_folder(wanted, ["config.json"], wanted.revision))


def find_model(
    wanted: ModelConfig, begun: Mapping[str, Any] | None = None, *, weights: bool = True
) -> Model:
    """`begun` has the facts of a run that exists. Without `weights` they are not looked for."""
    files = [*SMALL_FILES, *[SINGLE_FILE] * weights]
    folder = _model_folder(wanted, files, (begun or {}).get("commit") or wanted.revision)
    config = _read_config(wanted, folder)
    from_hub = bool(folder and folder != Path(wanted.path or ""))
    pretrained = bool(weights and folder and has_weights(folder))
    if folder and pretrained:
        if from_hub:  # the shards, by the names that the index gives them
            _model_folder(wanted, sorted(weight_files(folder)), folder.name)
        Pretrained(config, folder).check(ties=not begun)
    elif weights and folder and (from_hub or _has_other_weights(folder)):
        raise UserError(
            f"{wanted.path} has no model.safetensors, and weights are read in no other format: "
            "a pickle can run code. Convert them with save_pretrained."
        )
    text = config.get_text_config()
    tokenizer = _find_tokenizer(wanted, folder)
    is_foreign = pretrained and text.vocab_size > ByteTokenizer.SIZE  # not trained on our bytes
    if isinstance(tokenizer, ByteTokenizer) and (begun.get("only_ids") if begun else is_foreign):
        tokenizer = NoTokenizer()
    if isinstance(tokenizer, ByteTokenizer) and text.vocab_size >= tokenizer.SIZE:
        _name_ends(config, tokenizer.BOS, tokenizer.EOS)
    elif wanted.tokenizer and not pretrained:
        library = tokenizer.library
        _name_ends(config, library.bos_token_id, library.eos_token_id)
        if wanted.architecture:  # a shipped architecture grows to hold the tokenizer's words
            text.vocab_size = max(text.vocab_size, len(library))
    commit = folder.name if folder and from_hub else None
    return Model(config, folder, pretrained, tokenizer, Support(config), commit)


def _name_ends(config: Any, bos: int | None, eos: int | None) -> None:
    for part in (config, config.get_text_config()):
        part.bos_token_id, part.eos_token_id = bos, eos


def _find_tokenizer(wanted: ModelConfig, folder: Path | None) -> Tokenizer:
    if wanted.tokenizer:
        files = [*SMALL_FILES, *["*.py"] * wanted.trust_remote_code]
        folder = _fetch("model.tokenizer", wanted.tokenizer, files, None)
        if not has_tokenizer(folder):
            raise UserError(f"{wanted.tokenizer} has no tokenizer.json. Check model.tokenizer.")
    return load_tokenizer(folder, trust_remote_code=wanted.trust_remote_code)


def _read_config(wanted: ModelConfig, folder: Path | None) -> Any:
    logging.set_verbosity_error()
    if wanted.factory:
        return own_config(wanted.factory)
    try:
        if not folder:
            config = AutoConfig.for_model(**wanted.architecture or {})
        elif wanted.trust_remote_code:
            config = remote_config(folder)
        else:
            config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # each family checks its fields in its own way
        reason = " ".join(str(error).split("\n\n")[0].split())
        if "trust_remote_code" in str(error):
            reason = "it comes with code of its own. To run that, set model.trust_remote_code=true."
        raise UserError(
            f"Cannot read the config of {wanted.path or wanted.name}: {reason}"
        ) from None
    if wanted.architecture:
        known = {*type(config)().to_dict(), "model_type"}
        for name in sorted((wanted.architecture.keys() & vars(config).keys()) - known):
            raise UserError(f"A {config.model_type} has no field {name}. {nearest(name, known)}")
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING and not hasattr(config, "make_model"):
        raise UserError(f"{wanted.path} is a {config.model_type}, not a causal language model.")
    if getattr(config, "quantization_config", None):
        raise UserError(f"{wanted.path} is quantised. Name the model that it was made from.")
    return config


def _has_other_weights(folder: Path) -> bool:
    return any(file.suffix in OTHER_WEIGHTS for file in folder.iterdir())


def _model_folder(wanted: ModelConfig, files: list[str], revision: str | None) -> Path | None:
    if not wanted.path:
        return None
    if wanted.revision and Path(wanted.path).exists():
        raise UserError(f"{wanted.path} is a folder, which has no revisions. Drop model.revision.")
    files = [*files, *["*.py"] * wanted.trust_remote_code]
    folder = _fetch("model.path", wanted.path, files, revision)
    if not (folder / "config.json").is_file():
        raise UserError(f"{wanted.path} has no config.json. Point model.path at a model's folder.")
    return folder


def _fetch(key: str, path: str, files: list[str], revision: str | None) -> Path:
    if Path(path).exists():
        return Path(path)
    try:
        with disable_progress_bars():
            return Path(snapshot_download(path, revision=revision, allow_patterns=files))
    except GatedRepoError:
        problem = "is gated. Accept its terms on its page, and set HF_TOKEN."
    except RevisionNotFoundError:
        problem = f"has no revision {revision}. Check model.revision."
    except Exception as error:  # the Hub's own errors, and those of its HTTP client
        problem = (
            f"is not a folder, and the Hugging Face Hub did not give it ({type(error).__name__}). "
            f"Check {key} and the network; for a private or gated model, set HF_TOKEN."
        )
    raise UserError(f"{path} {problem}")
