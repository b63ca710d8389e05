"""The losses of a micro-batch, from whatever part of the last stage's outputs this rank has."""

from typing import NamedTuple

import torch
from torch import Tensor

from strategies.balance import balancing_loss
from strategies.batch import MicroBatch
from strategies.context import own_context
from strategies.grid import Grid
from strategies.stage import Stage
from strategies.vocabulary import cross_entropy


class Losses(NamedTuple):
    tokens: Tensor
    """Cross-entropy, summed over this rank's target tokens."""
    balance: Tensor
    """Summed over the rows. 0 for a model without one."""

    def counted_once(self, grid: Grid) -> Tensor:
        """Both, such that their sums over all ranks count every token and row a single time."""
        first = grid.position.tp == 0
        return torch.stack([self.tokens * first, self.balance * (first and grid.position.cp == 0)])


def losses(stage: Stage, batch: MicroBatch, logits: Tensor, tally: Tensor | None = None) -> Losses:
    grid = stage.grid
    labels = own_context(batch.labels, grid["cp"])  # they are already shifted
    tokens = cross_entropy(logits, labels, grid["tp"], stage.vocabulary)
    return Losses(tokens, tokens.new_zeros(()) if tally is None else balancing_loss(tally, grid))
