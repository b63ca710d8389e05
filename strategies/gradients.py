"""Finishing the gradients of parameters that several ranks hold, and counting each one once."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import accumulate, groupby

import torch
from torch import Tensor

from strategies.grid import Grid
from strategies.offload import Store
from strategies.weights import Piece

BUCKET_BYTES = 32 * 2**20
Gradients = Iterable[tuple[Piece, Tensor]]
"""Pieces, each with the gradient of the tensor that it is a piece of."""


def add_up_partial(gradients: Gradients, grid: Grid) -> None:
    """Sums tied embeddings, shared KV heads and the like, a bounded number of bytes at a time."""
    by_axis: dict[str, list[Tensor]] = defaultdict(list)
    for piece, gradient in gradients:
        for axis in piece.partial:
            part = torch.atleast_1d(piece.of(gradient))
            by_axis[axis] += part.split(max(BUCKET_BYTES // part[0].nbytes, 1))
    for axis, parts in sorted(by_axis.items()):
        ends = accumulate(part.nbytes for part in parts)
        for _, pairs in groupby(zip(ends, parts, strict=True), lambda p: p[0] // BUCKET_BYTES):
            bucket = [part for _, part in pairs]
            totals = grid[axis].all_reduce(torch.cat([p.flatten() for p in bucket]).to(grid.device))
            for part, total in zip(bucket, totals.split([p.numel() for p in bucket]), strict=True):
                part.copy_(total.view_as(part))


def squared_norm(gradients: Gradients, grid: Grid, store: Store) -> Tensor:
    """This rank's share of the whole model's squared gradient norm."""
    own = [
        (piece.of(gradient), gradient) for piece, gradient in gradients if piece.is_first_copy(grid)
    ]
    if not own:
        return torch.zeros((), device=grid.device)
    if own[0][0].is_cuda:  # in a few kernels
        return torch.nn.utils.get_total_norm([part for part, _ in own]).double().square()
    rows = []
    for part, gradient in own:
        # Row by row: a CPU's one fp32 sum over millions of squares would lose digits.
        rows.append(
            torch.linalg.vector_norm(torch.linalg.vector_norm(part, dim=-1), dtype=torch.float64)
        )
        store.release(gradient)
    return torch.stack(rows).square().sum().to(grid.device)
