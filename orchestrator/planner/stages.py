"""Sharing the layers out between stages, by cost."""

from bisect import bisect_left
from itertools import accumulate, pairwise

from orchestrator.planner.shape import ModelShape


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

    limit = bisect_left(range(total[-1]), True, max(costs), key=lambda n: starts(n)[0] == 0)
    return tuple(stop - start for start, stop in pairwise(starts(limit)))
