"""This module holds the built-in objectives."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from orchestrator.data.sequences import Example
from orchestrator.model.custom import import_object
from orchestrator.objectives.base import Divisor, Objective, Term
from strategies import UserError
from strategies.loss import Predictions


class CrossEntropy(Objective):
    """The loss is the mean negative log-probability of all target tokens in the global batch."""

    def __init__(self) -> None:
        self.terms = {"loss": Term("targets")}

    def sums(self, predictions: Predictions, examples: Sequence[Example]) -> dict[str, Tensor]:
        return {"loss": -predictions.summed_logprobs()}

    def logprob_weight(self, counts: Mapping[Divisor, float]) -> float:
        return -1 / counts["targets"]


class CustomLoss(Objective):
    """This calls `train.loss`, which takes logits and labels, and returns a sum and a count."""

    def __init__(self, path: str) -> None:
        self.terms = {"loss": Term("count")}
        self._function = import_object("train.loss", path)

    def sums(self, predictions: Predictions, examples: Sequence[Example]) -> dict[str, Tensor]:
        logits = predictions.logits()
        zero = logits.new_zeros((), dtype=torch.float32)
        if not examples:  # The user's function need not cope with a batch that is all padding.
            return {"loss": logits.sum() * 0, "count": zero}
        match self._function(logits, predictions.labels):
            case (Tensor(ndim=0) as total, int() | float() | Tensor(ndim=0) as count):
                return {"loss": total.float(), "count": zero + count}
        raise UserError("train.loss must return two numbers: a sum, as a tensor, and a count.")


class BalancingLoss(Objective):
    """The engine adds this loss for a mixture of experts. It keeps the experts' loads even."""

    whole_rows = True

    def __init__(self, coefficient: float) -> None:
        self.terms = {"aux_loss": Term("rows", coefficient)}

    def sums(self, predictions: Predictions, examples: Sequence[Example]) -> dict[str, Tensor]:
        return {"aux_loss": predictions.balancing_loss()}
