"""This module evaluates the model: before the first step, and after some of the later ones."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from orchestrator.common.progress import phase
from orchestrator.data.sequences import Example, PackedDataset, Row
from orchestrator.engine.sampling import greedy_answers
from orchestrator.engine.step_loss import StepLoss
from orchestrator.engine.trainer import Trainer
from orchestrator.protocol.sampling import ANSWER_IDS
from orchestrator.protocol.spec import TrainSpec
from strategies.grid import ParallelDims


def evaluate(trainer: Trainer) -> dict[str, Any]:
    """Returns the metrics of an evaluation during a run. All ranks call this together."""
    with _evaluating(trainer):
        metrics = _held_out_losses(trainer)
        if trainer.spec.sampling:
            metrics[ANSWER_IDS] = greedy_answers(trainer)
    return metrics


def evaluate_weights(
    grid: ParallelDims, spec: TrainSpec, checkpoint: Path | None
) -> dict[str, Any]:
    """Returns the held-out losses of a checkpoint, or with None those of the initial weights."""
    trainer = Trainer(spec, grid)
    trainer.restore(checkpoint)
    with _evaluating(trainer):
        return _held_out_losses(trainer)


@contextmanager
def _evaluating(trainer: Trainer) -> Iterator[None]:
    """Turns dropout off for the block."""
    stages = torch.nn.ModuleList(trainer.stages).eval()
    with phase("evaluation"), trainer.memory.counting():
        yield
    stages.train()


def _held_out_losses(trainer: Trainer) -> dict[str, Any]:
    spec = trainer.spec
    if not spec.eval_tokens:
        return {}
    data = PackedDataset(spec.eval_tokens, for_eval=True)
    if not spec.eval_sources:
        return {"eval_loss": _mean(trainer, _loss_on(trainer, (data[n] for n in range(len(data)))))}
    total, by_source = trainer.new_loss(), {}
    for name, rows in zip(spec.eval_sources, data.by_source(spec.seq_len), strict=True):
        total.add(loss := _loss_on(trainer, rows))
        if loss.targets:
            by_source[name] = _mean(trainer, loss)
    return {"eval_loss": _mean(trainer, total), "eval_loss_by_source": by_source}


def _loss_on(trainer: Trainer, rows: Iterator[Row]) -> StepLoss:
    loss = trainer.new_loss()
    while batch := list(islice(rows, trainer.spec.config.train.global_batch)):
        loss.pipeline(trainer.splitter.split([Example((row,)) for row in batch])).run_forward()
    return loss


def _mean(trainer: Trainer, loss: StepLoss) -> float:
    metrics, _ = loss.finish(*trainer.gather_named(loss.local_sums))
    return metrics["loss"]
