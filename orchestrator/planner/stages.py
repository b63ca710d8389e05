"""This module divides the model's layers between pipeline stages, so that their costs are even."""

from bisect import bisect_left
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from orchestrator.planner.shape import ModelShape


class StageLoad(NamedTuple):
    """This is one pipeline rank's part of the model. Each field is a number or an array."""

    rank: Any
    num_layers: Any
    layer_params: Any
    """The parameters of the rank's layers, which include `expert_params`."""
    expert_params: Any
    embedding_params: Any
    """The parameters of the embedding and the output head that are on this rank."""
    has_head: Any


@lru_cache(maxsize=4096)
def stage_loads(model: ModelShape, pp: int, chunks: int) -> tuple[StageLoad, StageLoad, StageLoad]:
    """Returns the loads of the first pipeline rank, the heaviest middle rank and the last rank.

    No other rank can be the slowest or use the most memory. Each rank runs `chunks` stages.
    """
    stages = balance(model, min(pp * chunks, len(model.layers)))
    bounds = list(pairwise([0, *accumulate(stages)]))
    head = model.hidden_size * model.vocab_size
    non_layer = model.parameters - sum(model.layers)
    embedding = non_layer if model.tied or pp == 1 else non_layer - head
    expert_fraction = model.expert_params / sum(model.layers)

    def load(rank: int) -> StageLoad:
        sizes = [size for start, stop in bounds[rank::pp] for size in model.layers[start:stop]]
        params, is_last = sum(sizes), rank == pp - 1
        outside = embedding if rank == 0 else head if is_last else 0
        return StageLoad(rank, len(sizes), params, params * expert_fraction, outside, is_last)

    first, last = load(0), load(pp - 1)
    middle = max(map(load, range(1, pp - 1)), key=lambda one: one.layer_params, default=first)
    return first, middle, last


def balance(model: ModelShape, stages: int) -> tuple[int, ...]:
    """Returns each stage's number of layers (at least one), minimising the highest stage cost.

    A layer or the head costs the number of parameters that a token uses. The embedding is only a
    lookup, but its gradient is as large as the head's, so it counts as a tenth of the head.
    """
    costs = list(model.active_params or model.layers)
    head = model.hidden_size * model.vocab_size
    costs[0] += head // 10
    costs[-1] += head
    cumulative = [0, *accumulate(costs)]

    def boundaries(limit: int) -> list[int]:
        """Fills stages backwards, each up to cost `limit`. The first boundary is 0 if all fit."""
        starts = [len(costs)]
        for earlier_stages in reversed(range(stages)):
            start = bisect_left(cumulative, cumulative[starts[0]] - limit)
            starts.insert(0, min(max(start, earlier_stages), starts[0] - 1))
        return starts

    # The best limit is the cost of some range of layers, and is within one layer of the mean.
    mean = cumulative[-1] // stages
    sums = np.unique(np.subtract.outer(cumulative, cumulative))
    limits = sums[(sums >= max(mean, *costs)) & (sums <= mean + max(costs))].tolist()
    best = limits[bisect_left(limits, True, key=lambda limit: boundaries(limit)[0] == 0)]
    return tuple(stop - start for start, stop in pairwise(boundaries(best)))
