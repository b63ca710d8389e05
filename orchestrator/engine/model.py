"""Finding the model that a config names, and everything about it that is known before training."""

import math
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
from orchestrator.planner.shape import ModelShape
from orchestrator.state.checkpoint import Checkpoint
from orchestrator.state.export import export
from orchestrator.state.pretrained import Pretrained, has_weights
from strategies import UserError
from strategies.blocks import find_blocks
from strategies.check import Support
from strategies.expert import find_experts
from strategies.skeleton import find_layers, skeleton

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

    def shape(self) -> ModelShape:
        model = skeleton(self.config)
        layers = find_layers(model)[1]
        blocks = [block for layer in layers for block in find_blocks(model, layer)]
        counts = [experts.num_experts for experts in find_experts(layers)]
        top_k = getattr(self.text_config, "num_experts_per_tok", None) or 1

        def active(layer: torch.nn.Module) -> int:
            idle = (_size(e) * (1 - top_k / e.num_experts) for e in find_experts(layer))
            return _size(layer) - int(sum(idle))

        return ModelShape(
            parameters=_size(model),
            layers=tuple(map(_size, layers)),
            width=model.get_input_embeddings().weight.shape[1],
            vocabulary=self.text_config.vocab_size,
            heads=frozenset((block.heads, block.kv_heads) for block in blocks if block.heads),
            experts=math.gcd(*counts),
            in_experts=sum(map(_size, find_experts(layers))),
            active=tuple(map(active, layers)) if counts else None,
        )

    def export(self, checkpoint: Path, precision: str, folder: Path) -> None:
        """Fills `folder` with the checkpoint's weights, the tokenizer and the configs."""
        export(self.config, Checkpoint(checkpoint), DTYPES[precision], folder)
        own = self.folder and self.folder / "generation_config.json"
        if own and own.exists() and not isinstance(self.tokenizer, ByteTokenizer):
            shutil.copyfile(own, folder / own.name)
        else:
            GenerationConfig.from_model_config(self.config).save_pretrained(folder)
        self.tokenizer.save(folder)


def _size(module: torch.nn.Module) -> int:
    return sum(p.numel() for p in module.parameters())


def find_model(wanted: ModelConfig) -> Model:
    logging.set_verbosity_error()
    folder = _fetch(wanted.path) if wanted.path else None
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


def _fetch(path: str) -> Path:
    folder = Path(path)
    if not folder.exists():
        try:
            with disable_progress_bars():
                folder = Path(snapshot_download(path, allow_patterns=DOWNLOADS))
        except Exception as error:  # the Hub's own errors, and those of its HTTP client
            raise UserError(
                f"{path} is not a folder, and the Hugging Face Hub did not give it "
                f"({type(error).__name__}). Check model.path and the network; "
                "for a private or gated model, set HF_TOKEN."
            ) from None
    if not (folder / "config.json").is_file():
        raise UserError(f"{path} has no config.json. Point model.path at a model's folder.")
    return folder
