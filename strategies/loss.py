"""The losses of a micro-batch, from whatever part of the last stage's outputs this rank has."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from strategies.balance import balancing_loss
from strategies.batch import MicroBatch
from strategies.context import own_context
from strategies.errors import UserError
from strategies.grid import Grid
from strategies.stage import Stage
from strategies.vocabulary import cross_entropy, whole_logits

OwnLoss = Callable[[Tensor, Tensor], Any]


class Losses(NamedTuple):
    tokens: Tensor
    """Cross-entropy, summed over this rank's target tokens."""
    balance: Tensor
    """Summed over the rows. 0 for a model without one."""
    counted: Tensor
    """What a user's own loss is to be divided by."""

    def counted_once(self, grid: Grid) -> Tensor:
        """All three, such that their sums over all ranks count each token and row once."""
        once = torch.stack([self.tokens, self.balance * (grid.position.cp == 0), self.counted])
        return once * (grid.position.tp == 0)


def losses(
    stage: Stage, batch: MicroBatch, outputs: Sequence[Tensor], own: OwnLoss | None = None
) -> Losses:
    logits, *tally = outputs
    grid, nothing = stage.grid, logits.new_zeros((), dtype=torch.float32)
    labels = own_context(batch.labels, grid["cp"])  # they are already shifted
    balance = balancing_loss(tally[0], grid) if tally else nothing
    if not logits.ndim:  # the head has taken the loss
        return Losses(logits, balance, nothing)
    if not own:
        return Losses(cross_entropy(logits, labels, grid["tp"], stage.vocabulary), balance, nothing)
    if not batch.real.any():  # a replica that has run out of rows
        return Losses(logits.float().sum() * 0, balance, nothing)
    match own(whole_logits(logits, grid["tp"], stage.vocabulary), labels):
        case (Tensor(ndim=0) as total, int() | float() | Tensor(ndim=0) as count):
            return Losses(total.float(), balance, (nothing + count).detach())
    raise UserError("train.loss must return two numbers: a sum, as a tensor, and a count.")
