"""Finishing the gradients of parameters that several ranks hold, and counting each one once."""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

from strategies.grid import Grid
from strategies.weights import Piece

Gradients = Iterable[tuple[Piece, Tensor]]
"""Pieces, each with the gradient of the tensor that it is a piece of."""


def add_up_partial(gradients: Gradients, grid: Grid) -> None:
    """Sums tied embeddings, shared KV heads and the like: one all-reduce for each axis."""
    by_axis = defaultdict(list)
    for piece, gradient in gradients:
        for axis in piece.partial:
            by_axis[axis].append(piece.of(gradient))
    for axis, parts in sorted(by_axis.items()):
        totals = grid[axis].all_reduce(torch.cat([p.flatten() for p in parts]).to(grid.device))
        for part, total in zip(parts, totals.split([p.numel() for p in parts]), strict=True):
            part.copy_(total.view_as(part))


def squared_norm(gradients: Gradients, grid: Grid) -> Tensor:
    """This rank's share of the whole model's squared gradient norm."""
    norms = [
        torch.linalg.vector_norm(piece.of(gradient), dim=-1).double().square().sum()
        for piece, gradient in gradients
        if piece.is_first_copy(grid)
    ]
    return (
        torch.stack(norms).sum().to(grid.device) if norms else torch.zeros((), device=grid.device)
    )
