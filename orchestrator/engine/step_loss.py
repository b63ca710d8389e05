"""This module runs micro-batches through the model, and turns their sums into a step's metrics."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from orchestrator.engine.batches import StepData
from orchestrator.engine.memory import MemoryTracker
from orchestrator.objectives.base import Divisor, Objective
from orchestrator.objectives.standard import BalancingLoss
from orchestrator.protocol.errors import TrainingError
from strategies.loss import Predictions, reports_sum
from strategies.parallel import moe_aux_loss
from strategies.parallel.pipeline import Pipeline
from strategies.stage import Stage


class StepLoss:
    """This class accumulates an objective's sums over one step or evaluation, on the device."""

    def __init__(
        self,
        objective: Objective,
        stages: list[Stage],
        memory: MemoryTracker,
        loss_scale: float,
        balancing_loss: bool | float | str = True,
    ) -> None:
        self._stages, self._grid = stages, stages[0].grid
        self._memory, self._loss_scale = memory, loss_scale
        self._objectives = [objective]
        if (coefficient := moe_aux_loss.coefficient(stages[-1].model)) is not None:
            # With a weight of 0 the loss is still reported, which shows how even the loads are.
            self._objectives.append(BalancingLoss(moe_aux_loss.weight(coefficient, balancing_loss)))
        self._terms = {name: t for each in self._objectives for name, t in each.terms.items()}
        self._counts: Counter[Divisor] = Counter()
        zeros = torch.zeros(len(self._terms) + 1, dtype=torch.float64, device=self._grid.device)
        self.local_sums = dict(zip([*self._terms, "count"], zeros, strict=True))
        """This is the rank's part of each sum. The caller all-gathers the parts for `finish`."""

    def pipeline(self, data: StepData) -> Pipeline:
        """Records the global batch's counts, and returns a pipeline that adds to `local_sums`."""
        self._counts.update(data.counts)
        divisors = self._divisors()
        if (weight := self._objectives[0].logprob_weight(divisors)) is not None:
            weight *= self._loss_scale
            data = data._replace(batches=[replace(b, logprob_weight=weight) for b in data.batches])
        return Pipeline(self._stages, self._grid, data.batches, partial(self._loss, data, divisors))

    def _loss(
        self, data: StepData, divisors: Mapping[Divisor, float], index: int, outputs: list[Tensor]
    ) -> Tensor:
        """Returns the scaled loss of one micro-batch, and adds its sums to `local_sums`."""
        predictions = Predictions(self._stages[-1], data.batches[index], outputs)
        parts = []
        for objective in self._objectives:
            sums = objective.sums(predictions, data.examples[index])
            if reports_sum(self._grid, whole_rows=objective.whole_rows):
                for name, value in sums.items():
                    self.local_sums[name].add_(value.detach())
            for name, term in objective.terms.items():
                parts.append(sums[name] * (self._loss_scale * term.weight / divisors[term.divisor]))
        self._memory.sample()  # The memory in use often peaks here.
        return sum(parts[1:], parts[0])

    @property
    def targets(self) -> int:
        return self._counts["targets"]

    def add(self, other: "StepLoss") -> None:
        """Adds the sums and the counts of a loss over other rows."""
        self._counts.update(other._counts)
        for name, value in other.local_sums.items():
            self.local_sums[name].add_(value)

    def finish(self, gathered: Mapping[str, Sequence[float]]) -> tuple[dict[str, float], float]:
        """Returns the metrics, and the number that the gradients must still be divided by."""
        divisors, count = self._divisors(), sum(gathered["count"])
        trained = {term.divisor for term in self._terms.values() if term.weight}
        correction = (count or 1) / divisors["count"] if "count" in trained else 1.0
        if correction != 1 and len(trained) > 1:  # It would wrongly rescale the other terms too.
            raise TrainingError(
                f"train.loss returned a count of {count:g}, but the step has "
                f"{self._counts['targets']} target tokens. With the balancing loss of a mixture "
                "of experts, it must return the number of target tokens."
            )
        divisors["count"] = count or 1
        metrics = {n: sum(gathered[n]) / divisors[term.divisor] for n, term in self._terms.items()}
        return metrics, self._loss_scale * correction

    def _divisors(self) -> dict[Divisor, float]:
        # "count" is the total of the counts that `train.loss` returns, and is known only after the
        # backward pass. Until `finish` corrects for it, the number of targets takes its place,
        # which keeps fp16 gradients in range.
        divisors: dict[Divisor, float] = {name: n or 1 for name, n in self._counts.items()}
        divisors["count"] = divisors["targets"]
        return divisors
