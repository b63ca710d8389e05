"""Sharing the layers out between stages, by cost."""

from bisect import bisect_left
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from orchestrator.planner.shape import ModelShape


class Share(NamedTuple):
    """What one pipeline rank has of the model. Each is a number, or an array of them."""

    rank: Any
    layers: Any
    in_layers: Any
    """Parameters, as are the next two."""
    in_experts: Any
    outside: Any
    has_head: Any


@lru_cache(maxsize=4096)
def shares(model: ModelShape, pp: int, chunks: int) -> tuple[Share, Share, Share]:
    """Of the first rank, the heaviest between the ends, and the last. Only they can be a limit."""
    stages = balance(model, min(pp * chunks, len(model.layers)))
    bounds = list(pairwise([0, *accumulate(stages)]))
    head = model.width * model.vocabulary
    embedding = model.outside if model.tied or pp == 1 else model.outside - head

    def share(rank: int) -> Share:
        own = [size for start, stop in bounds[rank::pp] for size in model.layers[start:stop]]
        outside = embedding if rank == 0 else head if rank == pp - 1 else 0
        return Share(rank, len(own), sum(own), sum(own) * in_experts, outside, rank == pp - 1)

    in_experts = model.in_experts / sum(model.layers)
    first, last = share(0), share(pp - 1)
    middle = max(map(share, range(1, pp - 1)), key=lambda one: one.in_layers, default=first)
    return first, middle, last


def balance(model: ModelShape, stages: int) -> tuple[int, ...]:
    """The layers of each stage, at least one, such that the dearest stage is as cheap as can be.

    A layer costs the parameters that a token goes through, and so does the head. The embedding is
    a lookup, but has as large a gradient to fill, reduce and apply: it counts a tenth as much.
    """
    costs = list(model.active or model.layers)
    head = model.width * model.vocabulary
    costs[0] += head // 10
    costs[-1] += head
    total = [0, *accumulate(costs)]

    def starts(limit: int) -> list[int]:
        """From the end, each stage takes all that it can. The first gets what is left."""
        found = [len(costs)]
        for earlier in reversed(range(stages)):
            furthest = bisect_left(total, total[found[0]] - limit)
            found.insert(0, min(max(furthest, earlier), found[0] - 1))
        return found

    even = total[-1] // stages
    sums = np.unique(np.subtract.outer(total, total))  # of every run of layers
    limits = sums[(sums >= max(even, *costs)) & (sums <= even + max(costs))].tolist()
    limit = limits[bisect_left(limits, True, key=lambda n: starts(n)[0] == 0)]
    return tuple(stop - start for start, stop in pairwise(starts(limit)))
