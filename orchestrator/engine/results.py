"""What a run leaves for its user: the model as `transformers` loads it, and a LoRA adapter."""

import json
import shutil
from pathlib import Path

from transformers import GenerationConfig

from orchestrator.config.schema import Config
from orchestrator.data.tokenizer import ByteTokenizer
from orchestrator.engine.adapters import save_adapter
from orchestrator.engine.model import DTYPES, Model
from orchestrator.state.checkpoint import Checkpoint
from orchestrator.state.export import export
from orchestrator.state.start import Merged, Start

GENERATION = "generation_config.json"


def write_model(
    model: Model, start: Start, checkpoint: Path, precision: str, folder: Path, *, for_chat: bool
) -> None:
    saved = Checkpoint(checkpoint)
    export(model.config, Merged(start, saved) if start.lora else saved, DTYPES[precision], folder)
    model.tokenizer.save(folder, for_chat=for_chat)
    _write_generation_config(model, folder, for_chat=for_chat)
    if model.folder and hasattr(model.config, "make_model"):
        for code in model.folder.glob("*.py"):
            shutil.copyfile(code, folder / code.name)


def write_adapter(
    model: Model, start: Start, checkpoint: Path, config: Config, folder: Path, *, for_chat: bool
) -> None:
    assert start.lora
    base = config.model.path if start.weights and not start.loads_weights else None
    save_adapter(
        start.lora, model.config, Checkpoint(checkpoint), folder, base, base and model.commit
    )
    model.tokenizer.save(folder, for_chat=for_chat)
    _write_generation_config(model, folder, for_chat=for_chat)


def _write_generation_config(model: Model, folder: Path, *, for_chat: bool) -> None:
    """A base model stops only at a document's end. Tuned on chat, it must stop at a turn's."""
    own, tokenizer = model.folder and model.folder / GENERATION, model.tokenizer
    if own and own.exists() and not isinstance(tokenizer, ByteTokenizer):
        shutil.copyfile(own, folder / GENERATION)
    else:
        GenerationConfig.from_model_config(model.config).save_pretrained(folder)
    if for_chat and tokenizer.template.end:
        fields = json.loads((folder / GENERATION).read_bytes())
        given = fields.get("eos_token_id")
        end = tokenizer.library.convert_tokens_to_ids(tokenizer.template.end)
        if end not in (ends := [given] if type(given) is int else given or []):
            fields |= {"eos_token_id": [*ends, end], "_from_model_config": False}
            (folder / GENERATION).write_text(json.dumps(fields, indent=2))
