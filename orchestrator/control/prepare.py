"""From a config to a job: find the model, tokenise the data, and settle what was left open."""

import importlib.util
import math
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from orchestrator.config.places import check_bucket, reaching
from orchestrator.config.schema import Config
from orchestrator.config.values import Values, changed
from orchestrator.control.tokens import tokenise
from orchestrator.data.cache import about
from orchestrator.data.sequences import Sequences
from orchestrator.engine.adapters import find_adapters
from orchestrator.engine.job import Job
from orchestrator.engine.model import Model
from orchestrator.engine.own import imported
from orchestrator.record.display import Display
from orchestrator.record.folder import RunFolder
from orchestrator.state.checkpoint import Checkpoint
from orchestrator.state.manifest import MANIFEST, Damaged, read_manifest
from orchestrator.state.shelf import Shelf, checkpoint_in
from orchestrator.state.start import Start
from strategies import UserError
from strategies.check import Support
from strategies.kernels.options import KernelOptions

DEMONSTRATION_STEPS = 60
LONGEST_DEFAULT_SEQUENCE = 1024


def prepare(config: Config, model: Model, folder: RunFolder, display: Display | None = None) -> Job:
    config = changed(config, {"run.dir": str(folder.home)} | _settled(config, model))
    if config.train.loss:
        imported("train.loss", config.train.loss)
    if config.train.precision == "fp8" and not importlib.util.find_spec("torchao"):
        raise UserError("train.precision=fp8 needs torchao. Install it with: pip install torchao")
    shelf = open_shelf(config, folder)
    shelf.discard_drafts()  # of a driver that was killed
    start = start_of(config, model, folder, shelf)
    shelf = replace(shelf, base_seed=start.seed)
    tokens = tokenise(config, model, folder, display or Display(quiet=True))
    folder.facts |= model.facts
    folder.facts.setdefault("pretrained", model.pretrained)
    folder.facts |= {"chat": True} if about(tokens.trained)["counts"]["conversations"] else {}
    rows = (config.train.epochs or 0) * len(Sequences(tokens.trained))
    steps = config.train.steps or max(math.ceil(round(rows / config.train.global_batch, 6)), 1)
    if (profiled := max(config.train.profiled_steps, default=0)) > steps:
        raise UserError(
            f"train.profile_steps has step {profiled}, and the run ends at step {steps}."
        )
    kernels = kernels_of(config, model.support, packed=tokens.is_packed)
    frozen = model.support.unused()
    return Job(config, start, tokens.trained, steps, shelf, frozen, tokens.held_out, kernels)


def kernels_of(config: Config, support: Support, *, packed: bool) -> KernelOptions:
    """With `train.compile=auto` nothing is compiled yet. Each plan decides that."""
    train, fp8 = config.train, config.train.precision == "fp8"
    if train.kernels == "reference":
        return KernelOptions(fp8=fp8, packed=packed)
    found = support.kernels(packed=packed, own_loss=bool(train.loss))
    # A user's own loss may draw random numbers too.
    has_dropout = found.has_dropout or bool(
        train.loss or (config.lora.rank and config.lora.dropout)
    )
    return replace(found, compile=train.compile is True, fp8=fp8, has_dropout=has_dropout)


def start_of(config: Config, model: Model, folder: RunFolder, shelf: Shelf) -> Start:
    lora = find_adapters(config.lora, model.config, _saved_names(shelf) if config.lora.rank else ())
    start = Start(
        model.config, model.folder if model.pretrained else None, config.train.seed, (), lora
    )
    # Once a run has all its weights in a checkpoint of its own, the other may be gone.
    if not config.checkpoint.load or (not lora and shelf.newest()):
        return start
    if lora and folder.saved_config:
        return replace(start, checkpoints=shelf.foundations(), seed=folder.facts["base_seed"])
    loaded = checkpoint_in(folder.facts.get("loaded") or config.checkpoint.load)
    folder.facts["loaded"] = str(loaded)
    start = replace(start, checkpoints=(loaded,))
    start.check()
    if not lora:
        return start
    if start.loads_adapters:  # they are nothing without the weights that they were trained on
        under = Shelf.at(str(loaded.parent)).foundations()[:1]
        under = tuple(c for c in under if not replace(start, checkpoints=(c,)).loads_adapters)
        start = replace(
            start, checkpoints=(*under, loaded), seed=read_manifest(loaded)["base_seed"]
        )
    folder.facts["base_seed"] = start.seed
    return replace(start, checkpoints=shelf.found_on(start.checkpoints))


def _saved_names(shelf: Shelf) -> list[str]:
    for checkpoint in shelf.whole():
        with suppress(Damaged, FileNotFoundError):
            return list(Checkpoint(checkpoint).shapes())
    return []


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
        tuning = 2e-4 if config.lora.rank else 2e-5
        is_trained = model.pretrained or config.checkpoint.load
        values["optim.lr"] = tuning if is_trained else float(f"{from_scratch:.1e}")
    if config.lora.rank and config.lora.alpha == "auto":
        values["lora.alpha"] = 2 * config.lora.rank
    if not config.train.steps and not config.train.epochs:
        values |= {"train.epochs": 1} if config.data.path else {"train.steps": DEMONSTRATION_STEPS}
    return values


def open_shelf(config: Config, folder: RunFolder) -> Shelf:
    path = config.checkpoint.dir or str(folder.home / "checkpoints")
    shelf = Shelf.at(path, folder.run_id, config.checkpoint.keep, config.elastic.wait_timeout_s)
    with reaching(path):
        check_bucket(path)
        newest = shelf.newest()
    if not newest and (last := folder.last_checkpoint()):
        raise UserError(
            f"{path} has no checkpoint, so resuming would start again from step 0. The run last "
            f"saved {last}. Put that back or set checkpoint.dir; or train on from the run's model, "
            "with model.path and another run.dir."
        )
    return shelf


def shared_paths(job: Job) -> list[Path]:
    """That every node must see."""
    return [checkpoint / MANIFEST for checkpoint in job.start.checkpoints]
