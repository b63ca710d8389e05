"""What the planner is told of a run. A model, a packing or a pin that is not exact is refused."""

import shutil
from dataclasses import replace
from math import inf
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from orchestrator.config.schema import Config
from orchestrator.control.prepare import kernels_of
from orchestrator.data.sequences import Sequences, document_lengths
from orchestrator.engine.adapters import find_adapters
from orchestrator.engine.job import Job
from orchestrator.engine.model import Model
from orchestrator.engine.shape import attention_windows, shape_of
from orchestrator.planner import rules
from orchestrator.planner.shape import ModelShape, RowSample, Workload, attended_pairs
from strategies import UserError
from strategies.check import Support
from strategies.kernels.options import KernelOptions
from strategies.layout import Feature
from strategies.shrink import shallow

PREVIEW_LAYERS = 8
SAMPLED_ROWS = 64
_PREVIEWS: dict[str, tuple[Support, ModelShape, KernelOptions]] = {}


def preview(config: Config, model: Any) -> tuple[Workload, str]:
    """For `plan`, which checks only the model's first layers. With a warning, if one is due."""
    masked = config.data.pack or _is_windowed(config, model)
    train = config.train
    settings = config.data.pack, config.lora, train.loss, train.kernels, train.compile
    key = f"{masked} {settings} {model.to_json_string(use_diff=False)}"
    if key not in _PREVIEWS:  # so that many plans for one model take a moment each
        support = Support(shallow(model, PREVIEW_LAYERS))
        support = support if support.reference else Support(model)
        kernels = kernels_of(config, support, packed=config.data.pack)
        lora = find_adapters(config.lora, model)
        _PREVIEWS[key] = (
            support,
            shape_of(model, masked=masked, lora=lora, kernels=kernels),
            kernels,
        )
    support, shape, kernels = _PREVIEWS[key]
    warning = "" if support.reference else " No split of this family could be checked."
    if config.data.pack and support.refusal("packing"):
        warning += " It cannot keep packed documents apart, so a run needs data.pack=false."
    whole_rows = _sample(1.0, np.array([int(config.data.seq_len)]), model, shape)
    return replace(_checked(config, model, support, shape, kernels), sample=whole_rows), warning


def workload(job: Job, model: Model) -> Workload:
    config, packed = job.config, job.kernels.packed
    masked = packed or _is_windowed(config, model.config)
    shape = shape_of(model.config, masked=masked, lora=job.start.lora, kernels=job.kernels)
    work = _checked(config, model.config, model.support, shape, job.kernels)
    if packed and (reason := model.support.refusal("packing")):
        raise UserError(
            f"{config.model.title} cannot be shown to keep packed documents "
            f"apart: {reason}. Set data.pack=false."
        )
    rows = Sequences(job.tokens, config.data.weights).batch(1, SAMPLED_ROWS, config.train.seed)
    lengths = document_lengths(rows)
    targets = sum(row.targets for row in rows) / int(lengths.sum())
    return replace(work, steps=job.steps, sample=_sample(targets, lengths, model.config, shape))


def _sample(targets: float, lengths: NDArray[Any], model: Any, shape: ModelShape) -> RowSample:
    pairs = attended_pairs(lengths, attention_windows(model))
    return RowSample(targets, pairs / int(lengths.sum()) / len(shape.layers))


def _is_windowed(config: Config, model: Any) -> bool:
    window = getattr(model.get_text_config(), "sliding_window", None) or 0
    return 0 < window <= int(config.data.seq_len)


def _checked(
    config: Config, model: Any, support: Support, shape: ModelShape, kernels: KernelOptions
) -> Workload:
    name, text = config.model.title, model.get_text_config()
    for field in ("layerdrop", "decoder_layerdrop"):
        if getattr(text, field, 0):
            raise UserError(
                f"{name} skips layers at random, so ranks would not run the same ones. "
                f"Set {field} to 0 in its config.json."
            )
    if support.reference and (reason := support.refusal("training")):
        raise UserError(f"{name} is of a family that cannot be trained here: {reason}.")
    seq_len, train = int(config.data.seq_len), config.train
    limits = config.elastic.max_gpus or inf, _free_disk(config)

    def refusal(feature: Feature) -> str | None:
        if feature == "cp" and train.loss:
            return "train.loss is given whole sequences"
        return support.refusal(feature)

    work = Workload(shape, train.global_batch, seq_len, refusal, train.precision, *limits, kernels)
    work = replace(work, may_compile=train.compile == "auto" and train.kernels == "auto")
    if problem := rules.against_model(rules.least_degrees(config.strategy), work, config.strategy):
        raise UserError(problem)
    return work


def _free_disk(config: Config) -> float:
    """The driver sees the run's folder. It cannot see each node's `strategy.offload_dir`."""
    if config.strategy.offload_dir or not config.run.dir or not Path(config.run.dir).exists():
        return inf
    return shutil.disk_usage(config.run.dir).free
