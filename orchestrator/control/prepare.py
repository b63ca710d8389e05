"""From a config to a job: find the model, tokenise the data, and settle what was left open."""

import math
from pathlib import Path
from typing import Any

from orchestrator.config.schema import Config
from orchestrator.config.values import Values, changed
from orchestrator.data import cache
from orchestrator.data.sequences import Sequences
from orchestrator.engine.job import Job
from orchestrator.engine.model import Model
from orchestrator.record.folder import RunFolder
from orchestrator.state.shelf import Shelf
from strategies import UserError

DEMONSTRATION_STEPS = 60
LONGEST_DEFAULT_SEQUENCE = 1024


def prepare(config: Config, model: Model, folder: RunFolder) -> Job:
    config = changed(config, {"run.dir": str(folder.path)} | _settled(config, model))
    root = Path(config.data.cache_dir or folder.path / "tokens")
    tokens = cache.prepare(config.data, model.tokenizer, model.text_config.vocab_size, root)
    folder.hold_to(tokens.name)
    rows = (config.train.epochs or 0) * len(Sequences(tokens))
    steps = config.train.steps or max(math.ceil(round(rows / config.train.global_batch, 6)), 1)
    weights = model.folder if model.pretrained else None
    shelf = _open_shelf(config, folder)
    return Job(config, model.config, weights, tokens, steps, shelf, model.support.unused())


def sequence_length(config: Config, model: Any) -> int:
    """`model` is the `transformers` config."""
    text, wanted = model.get_text_config(), config.data.seq_len
    positions = max(getattr(text, "max_position_embeddings", None) or 0, 0)
    if wanted == "auto":
        return min(positions or LONGEST_DEFAULT_SEQUENCE, LONGEST_DEFAULT_SEQUENCE)
    if 0 < positions < wanted and not getattr(text, "rope_parameters", None):
        raise UserError(
            f"data.seq_len={wanted} is more than the model's {positions} positions. Lower it."
        )
    return wanted


def _settled(config: Config, model: Model) -> Values:
    values: Values = {"data.seq_len": sequence_length(config, model.config)}
    text = model.text_config
    if config.optim.lr == "auto":
        # From scratch, the rate that works falls with the width: 3e-3 at 128, 3e-4 at 4,096.
        from_scratch = 3e-3 * min(128 / getattr(text, "hidden_size", 128), 1) ** (2 / 3)
        values["optim.lr"] = 2e-5 if model.pretrained else float(f"{from_scratch:.1e}")
    if not config.train.steps and not config.train.epochs:
        values |= {"train.epochs": 1} if config.data.path else {"train.steps": DEMONSTRATION_STEPS}
    return values


def _open_shelf(config: Config, folder: RunFolder) -> Shelf:
    path = Path(config.checkpoint.dir or folder.path / "checkpoints")
    shelf = Shelf(path, folder.run_id, config.checkpoint.keep)
    if not shelf.newest() and (last := folder.last_checkpoint()):
        raise UserError(
            f"{path} has no checkpoint, so resuming would start again from step 0. The run last "
            f"saved {last}. Put that back or set checkpoint.dir; or train on from the run's model, "
            "with model.path and another run.dir."
        )
    shelf.discard_drafts()  # of a driver that was killed
    return shelf


def shared_paths(job: Job) -> list[Path]:
    """That every node must see."""
    return [job.tokens, *([job.weights] if job.weights else [])]
