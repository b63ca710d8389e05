"""Finding the model that a config names, and everything about it that is known before training."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from huggingface_hub.utils import disable_progress_bars
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, GenerationConfig, logging

from orchestrator.config.schema import ModelConfig
from orchestrator.config.values import nearest
from orchestrator.data.tokenizer import ByteTokenizer, Tokenizer, load_tokenizer
from orchestrator.state.checkpoint import Checkpoint
from orchestrator.state.export import export
from orchestrator.state.pretrained import Pretrained, has_weights
from strategies import UserError
from strategies.check import Support

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
DOWNLOADS = ["*.json", "model*.safetensors", "*.model", "*.txt", "*.jinja"]
OTHER_WEIGHTS = {".bin", ".pt", ".pth", ".ckpt", ".gguf", ".h5", ".msgpack", ".safetensors"}


@dataclass(frozen=True)
class Model:
    config: Any
    folder: Path | None
    pretrained: bool
    tokenizer: Tokenizer
    support: Support

    @property
    def text_config(self) -> Any:
        return self.config.get_text_config()

    def export(self, checkpoint: Path, precision: str, folder: Path) -> None:
        """Fills `folder` with the checkpoint's weights, the tokenizer and the configs."""
        export(self.config, Checkpoint(checkpoint), DTYPES[precision], folder)
        own = self.folder and self.folder / "generation_config.json"
        if own and own.exists() and not isinstance(self.tokenizer, ByteTokenizer):
            shutil.copyfile(own, folder / own.name)
        else:
            GenerationConfig.from_model_config(self.config).save_pretrained(folder)
        self.tokenizer.save(folder)


def find_config(wanted: ModelConfig) -> Any:
    """The `transformers` config alone. Of a model on the Hub, nothing else is fetched."""
    return _read_config(wanted, _fetch(wanted.path, ["config.json"]) if wanted.path else None)


def _read_config(wanted: ModelConfig, folder: Path | None) -> Any:
    logging.set_verbosity_error()
    try:
        if folder:
            config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        else:
            config = AutoConfig.for_model(**wanted.architecture or {})
    except Exception as error:  # each family checks its fields in its own way
        reason = " ".join(str(error).split("\n\n")[0].split())
        raise UserError(
            f"Cannot read the config of {wanted.path or wanted.name}: {reason}"
        ) from None
    if wanted.architecture:
        known = {*type(config)().to_dict(), "model_type"}
        for name in sorted((wanted.architecture.keys() & vars(config).keys()) - known):
            raise UserError(f"A {config.model_type} has no field {name}. {nearest(name, known)}")
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise UserError(f"{wanted.path} is a {config.model_type}, not a causal language model.")
    if getattr(config, "quantization_config", None):
        raise UserError(f"{wanted.path} is quantised. Name the model that it was made from.")
    return config


def find_model(wanted: ModelConfig) -> Model:
    folder = _fetch(wanted.path, DOWNLOADS) if wanted.path else None
    config = _read_config(wanted, folder)
    pretrained = bool(folder and has_weights(folder))
    if folder and pretrained:
        Pretrained(config, folder).check()
    elif folder and (folder != Path(wanted.path or "") or _has_other_weights(folder)):
        raise UserError(
            f"{wanted.path} has no model.safetensors, and weights are read in no other format: "
            "a pickle can run code. Convert them with save_pretrained."
        )
    tokenizer = load_tokenizer(folder)
    if (
        isinstance(tokenizer, ByteTokenizer)
        and config.get_text_config().vocab_size >= tokenizer.SIZE
    ):
        config.bos_token_id, config.eos_token_id = tokenizer.BOS, tokenizer.EOS
    return Model(config, folder, pretrained, tokenizer, Support(config))


def _has_other_weights(folder: Path) -> bool:
    return any(file.suffix in OTHER_WEIGHTS for file in folder.iterdir())


def _fetch(path: str, files: list[str]) -> Path:
    folder = Path(path)
    if not folder.exists():
        try:
            with disable_progress_bars():
                folder = Path(snapshot_download(path, allow_patterns=files))
        except Exception as error:  # the Hub's own errors, and those of its HTTP client
            raise UserError(
                f"{path} is not a folder, and the Hugging Face Hub did not give it "
                f"({type(error).__name__}). Check model.path and the network; "
                "for a private or gated model, set HF_TOKEN."
            ) from None
    if not (folder / "config.json").is_file():
        raise UserError(f"{path} has no config.json. Point model.path at a model's folder.")
    return folder
