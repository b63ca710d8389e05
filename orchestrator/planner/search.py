"""Finding the fastest layouts that fit.

Splits are tried in the order of a time that they cannot beat, a batch at once, until that time is
more than what has been found. So the result is that of trying them all.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from math import inf
from typing import Any, NamedTuple

import numpy as np

from orchestrator.config.schema import StrategyConfig
from orchestrator.planner.estimate import Estimate
from orchestrator.planner.layouts import Array, Layouts, ceil_div
from orchestrator.planner.memory import Footprint
from orchestrator.planner.placement import Pool
from orchestrator.planner.shape import Workload
from orchestrator.planner.space import Space, Splits
from orchestrator.planner.speed import Speed
from strategies.layout import Feature, Offload

FIRST_BATCH, LARGEST_BATCH = 12, 192
HOPELESS = 1.25
"""If a split's leanest option is this full, none of the others fits."""


class Merit(NamedTuple):
    """Less is better."""

    last_resort: bool
    kinds_missing: int
    idle_stand_ins: int
    seconds: float


class _Find(NamedTuple):
    merit: Merit
    layouts: Layouts
    at: tuple[int, ...]
    pool: Pool


@dataclass
class Search:
    work: Workload
    strategy: StrategyConfig
    pools: Sequence[Pool]
    refused: Collection[Feature] = ()
    count: int = 1
    _finds: dict[Any, _Find] = field(default_factory=dict)
    """The best of each kind, so that the runners-up are more than small changes to the winner."""

    def best(self) -> list[Estimate]:
        """Up to `count` that fit, the best first."""
        for offload in self.offloads:
            for pool in self.pools:
                self._search(pool, offload)
        leaders = self._leaders()
        # A layout that does less of what the preset asks for is no runner-up.
        rivals = (find for find in leaders if find.merit[:2] == leaders[0].merit[:2])
        return [Estimate.of(find.layouts, find.at, find.pool) for find in rivals]

    def nearest_miss(self) -> Estimate | None:
        """The layout that is least over. None if the pools have room for no split at all."""
        misses = []
        for pool in self.pools:
            space = self._space(pool)
            splits = space.splits(pool.units)
            for offload in self.offloads if len(splits.dp) else ():
                layouts = space.leanest(splits, offload)
                fullness = Footprint(layouts, pool.floor).fullness
                at = np.unravel_index(fullness.argmin(), fullness.shape)
                misses.append((fullness.min(), Estimate.of(layouts, tuple(map(int, at)), pool)))
        return min(misses, key=lambda miss: miss[0])[1] if misses else None

    def fewest_gpus(self, pool: Pool, offload: Offload, most: int) -> float:
        """That hold the model, if the pool had any number of its nodes. Infinite past `most`."""
        space, size = self._space(pool), pool.floor.gpus
        splits = space.splits(lambda tp: {size // tp * tp: most} if tp <= size else {})
        for batch in np.array_split(splits.gpus.argsort(), len(splits.dp) // 2048 + 1):
            some = splits.take(batch)
            if len(fitting := some.gpus[_fullness(space, some, offload) <= 1]):
                return int(fitting.min())
        return inf

    @property
    def offloads(self) -> Sequence[Offload]:
        return (
            ("none", "cpu", "disk") if self.strategy.offload == "auto" else [self.strategy.offload]
        )

    def _space(self, pool: Pool) -> Space:
        return Space(self.work, self.strategy, pool.floor, self.refused)

    def _search(self, pool: Pool, offload: Offload) -> None:
        space, virtual = self._space(pool), pool.floor.virtual
        uninvited = offload != self.offloads[0]
        # Offload comes only where nothing else fits. Under `auto` that is asked of the nodes that a
        # layout uses, so that more nodes cannot rule out the layout that was the fastest.
        last_resort = uninvited and (virtual or self.strategy.uses != "auto")
        if last_resort and self._finds:
            return
        splits = space.splits(pool.units)
        if uninvited and not last_resort and len(splits.dp):
            earlier = self.offloads[self.offloads.index(offload) - 1]
            on_their_nodes = ceil_div(splits.gpus, splits.unit) * pool.floor.gpus
            enough = self.fewest_gpus(pool, earlier, on_their_nodes.max())
            splits = splits.take(on_their_nodes < enough)
        splits = splits.take(_fullness(space, splits, offload) <= HOPELESS)
        if not len(splits.dp):
            return

        missing, idle = -space.asked_in_use(splits), -splits.gpus * virtual
        bounds = _least_seconds(space, splits)

        def merit(split: int, seconds: float) -> Merit:
            return Merit(last_resort, missing[split], idle[split], seconds)

        for batch in _batches(np.lexsort((bounds, idle, missing))):
            if merit(batch[0], bounds[batch[0]]) >= self._to_beat(self._leaders()):
                break
            self._try(space.options(splits.take(batch), offload), pool, batch, merit)

    def _try(
        self, layouts: Layouts, pool: Pool, batch: Array, merit: Callable[[int, float], Merit]
    ) -> None:
        """Keeps the best option of each split at each ZeRO stage."""
        footprint = Footprint(layouts, pool.floor)
        seconds = Speed(layouts, pool.floor).step().total
        seconds = np.where(footprint.fullness <= 1, seconds, inf)
        best = seconds.reshape(len(seconds), -1, len(batch)).argmin(1)
        options = np.array(np.unravel_index(best, seconds.shape[1:-1]))
        for split, zero in np.ndindex(len(batch), len(seconds)):
            at = (zero, *options[:, zero, split].tolist(), split)
            if seconds[at] < inf:
                find = _Find(merit(int(batch[split]), seconds[at]), layouts, at, pool)
                degrees = (getattr(layouts, n).flat[split] for n in ("pp", "tp", "cp", "ep"))
                sharing = layouts.dp.flat[split] * layouts.cp.flat[split] > 1
                kind = (*degrees, zero * sharing)
                if kind not in self._finds or find.merit < self._finds[kind].merit:
                    self._finds[kind] = find

    def _leaders(self) -> list[_Find]:
        """At most two ZeRO stages of one split, and none that only repeats a lower stage."""
        ranked = sorted(self._finds.items(), key=lambda item: (item[1].merit, item[0]))
        times: dict[Any, list[Merit]] = {}
        leaders: list[_Find] = []
        for kind, find in ranked:
            same = times.setdefault(kind[:-1], [])
            if len(same) < 2 and find.merit not in same and len(leaders) < self.count:
                same.append(find.merit)
                leaders.append(find)
        return leaders

    def _to_beat(self, leaders: list[_Find]) -> Merit:
        return leaders[-1].merit if len(leaders) == self.count else Merit(True, 1, 0, inf)


def _fullness(space: Space, splits: Splits, offload: Offload) -> Array:
    if not len(splits.dp):
        return np.zeros(0)
    return Footprint(space.leanest(splits, offload), space.floor).fullness.ravel()


def _least_seconds(space: Space, splits: Splits) -> Array:
    plain: dict[str, Any] = {"zero": [0, 1], "recompute": ["none"], "rows": [1]}
    plain["pp_schedule"] = ["1f1b", "interleaved"]
    least = Speed(space.options(splits, "none", **plain), space.floor).least()
    return least.reshape(-1, len(splits.dp)).min(0)


def _batches(order: Array) -> Iterator[Array]:
    start, size = 0, FIRST_BATCH
    while start < len(order):
        yield order[start : start + size]
        start, size = start + size, min(2 * size, LARGEST_BATCH)
