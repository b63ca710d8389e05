"""What a step differentiates, and the sums that its metrics come from."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from orchestrator.engine.job import Job, TrainingError
from orchestrator.engine.own import imported
from strategies import balance
from strategies.batch import MicroBatch
from strategies.loss import losses
from strategies.stage import Stage


class Objective:
    def __init__(self, job: Job, last: Stage, at_its_fullest: Callable[[], None]) -> None:
        """`last` is this rank's last stage."""
        self._stage, self._at_its_fullest = last, at_its_fullest
        path = job.config.train.loss
        self._own = imported("train.loss", path) if path else None
        self.balance = balance.coefficient(last.model)

    def begin(self, per_row: float = 0.0) -> tuple[Callable[..., Any], Tensor]:
        """A pipeline's loss, and where it adds up this rank's share of each of `Losses`."""
        sums = torch.zeros(3, dtype=torch.float64, device=self._stage.grid.device)
        return partial(self._loss, sums, per_row * (self.balance or 0.0)), sums

    def _loss(self, sums: Tensor, per_row: float, batch: MicroBatch, *outputs: Tensor) -> Tensor:
        loss = losses(self._stage, batch, outputs, self._own)
        self._at_its_fullest()
        sums.add_(loss.counted_once(self._stage.grid).detach())
        return loss.tokens * batch.scale + loss.balance * per_row

    def count(self, targets: int, counted: float) -> float:
        """What the loss is divided by. A user's own says so only after the backward pass."""
        if self._own and self.balance and counted != targets:
            raise TrainingError(
                f"train.loss counted {counted:g}, and the step has {targets} target tokens. "
                "Beside the balancing loss of a mixture of experts, it must count those."
            )
        return (counted if self._own else targets) or 1
