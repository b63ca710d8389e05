"""The layouts that a preset, the pins and the model leave to choose from.

A *split* is a set of degrees on a pool of nodes, and has many *options*: micro-batch, ZeRO stage
and the rest. No list here depends on how many nodes there are, other than by being cut short. So a
larger cluster has every layout of a smaller one.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cache
from math import lcm
from typing import Any, NamedTuple

import numpy as np

from orchestrator.config.schema import StrategyConfig
from orchestrator.planner import rules
from orchestrator.planner.layouts import Array, Layouts, ceil_div
from orchestrator.planner.placement import Floor
from orchestrator.planner.rules import CHUNKS, pin
from orchestrator.planner.shape import Workload
from strategies.layout import Feature, Offload

MICRO_BATCH_TOKENS, VIRTUAL_MICRO_BATCH_TOKENS = 2**17, 2**12
"""Past these, a larger micro-batch gains nothing."""
SHORTEST_CONTEXT_SLICE = 4096
"""Unless it is asked for, CP is for long sequences. For short ones it is no better than TP."""
OPTIONS = ("zero", "pp_inside", "shard", "pp_schedule", "recompute", "sequence_parallel", "rows")
"""The axes of `Space.options`. The splits run along one more."""


class Splits(NamedTuple):
    dp: Array
    pp: Array
    tp: Array
    cp: Array
    ep: Array
    unit: Array

    @property
    def gpus(self) -> Array:
        return self.dp * self.pp * self.tp * self.cp

    def take(self, which: Array) -> "Splits":
        return Splits(*(column[which] for column in self))


@dataclass(frozen=True)
class Space:
    work: Workload
    strategy: StrategyConfig
    floor: Floor
    refused: Collection[Feature] = ()

    def splits(self, units: Callable[[int], dict[int, int]]) -> Splits:
        """`units` is `Pool.units`, or stands in for it."""
        model, batch = self.work.model, self.work.global_batch
        heads = min((heads for heads, _ in model.heads), default=1)
        sizes = range(1, self.floor.gpus + 1)
        chunks = CHUNKS if self.strategy.pp_schedule == "interleaved" else 1
        depths = self._worth_trying(len(model.layers) // chunks, also=len(model.layers) + 1)
        shortest = 1 if "cp" in rules.asked(self.strategy) else SHORTEST_CONTEXT_SLICE
        found = [np.zeros((len(Splits._fields), 0), int)]
        for tp in self._degrees("tp", [tp for tp in sizes if self._can_split(tp)]):
            widths = _divisors(max(heads // tp, 1))
            widths = [cp for cp in widths if cp == 1 or cp * shortest <= self.work.seq_len]
            for ep in self._degrees("ep", _divisors(model.experts or 1)):
                step = lcm(ep, pin(self.strategy, "shard") or 1)
                replicas = {ceil_div(dp, step) * step for dp in self._worth_trying(batch)}
                dps = self._degrees("dp", sorted(replicas), least=step)
                axes = dps, self._degrees("pp", depths), [tp], self._degrees("cp", widths), [ep]
                for unit, ranks in units(tp).items():
                    table = Splits(*(axis.ravel() for axis in np.meshgrid(*axes, [unit])))
                    found.append(
                        np.array(
                            table.take(
                                (table.gpus <= min(ranks, self.work.most_gpus))
                                & (table.dp % step == 0)
                            )
                        )
                    )
        return Splits(*np.concatenate(found, axis=1))

    def asked_in_use(self, splits: Splits) -> Array:
        """How many of the kinds that the preset asks for each split has."""
        degrees = splits._asdict()
        if "shard" in rules.asked(self.strategy):
            degrees["shard"] = np.where((shard := self._hsdp(splits)) < splits.dp, shard, 1)
        return sum((degrees[kind] > 1 for kind in rules.asked(self.strategy)), 0 * splits.dp)

    def options(self, splits: Splits, offload: Offload, **only: Sequence[Any]) -> Layouts:
        """Every option of every split, the plainest first. `only` narrows some of the axes."""
        lists = {name: self._values(name, only) for name in OPTIONS}
        # An axis along which these splits would only repeat themselves is cut short.
        most_rows = ceil_div(self.work.global_batch, splits.dp.min())
        lists["rows"] = [n for n in lists["rows"] if n < 2 * most_rows] or lists["rows"]
        idle = {"pp_schedule": splits.pp == 1, "sequence_parallel": splits.tp == 1}
        idle |= dict.fromkeys(("pp_inside", "shard"), splits.gpus <= splits.unit)
        lists |= {name: lists[name][:1] for name in idle if idle[name].all()}
        values = {name: _along(name, lists[name]) for name in OPTIONS}
        dp, pp, tp, cp, ep, unit = (column.reshape(*[1] * len(OPTIONS), -1) for column in splits)
        # Micro-batches of at most so many rows, made even.
        rows = ceil_div(self.work.global_batch, dp)
        tokens = VIRTUAL_MICRO_BATCH_TOKENS if self.floor.virtual else MICRO_BATCH_TOKENS
        most = np.minimum(values["rows"], np.maximum(tokens * cp // self.work.seq_len, 1))
        micro_batch = ceil_div(rows, ceil_div(rows, most))
        schedule = np.where(pp > 1, values["pp_schedule"], self._plain_schedule)
        shallow = (schedule == "interleaved") & (pp * CHUNKS > len(self.work.model.layers))
        schedule = np.where(shallow & (pp > 1), "1f1b", schedule)
        return Layouts(
            self.work,
            *(dp, pp, tp, cp, ep),
            zero=values["zero"],
            shard=self._shard(splits, values["shard"]),
            micro_batch=values["rows"] if pin(self.strategy, "micro_batch") else micro_batch,
            sequence_parallel=values["sequence_parallel"] & (tp > 1),
            pp_schedule=schedule,
            recompute=values["recompute"],
            chunks=np.where((schedule == "interleaved") & (pp > 1), CHUNKS, 1),
            unit=unit,
            pp_inside=values["pp_inside"],
            offload=offload,
        )

    def leanest(self, splits: Splits, offload: Offload) -> Layouts:
        """The option of each split that takes the least memory, or nearly."""
        last = {name: self._values(name, {})[-1:] for name in OPTIONS}
        first = {name: self._values(name, {})[:1] for name in ("shard", "pp_schedule", "rows")}
        return self.options(splits, offload, **last | first)

    @property
    def _plain_schedule(self) -> str:
        return "1f1b" if self.strategy.pp_schedule == "auto" else self.strategy.pp_schedule

    def _values(self, name: str, only: dict[str, Sequence[Any]]) -> Sequence[Any]:
        strategy, virtual = self.strategy, self.floor.virtual
        setting = getattr(strategy, "micro_batch" if name == "rows" else name, "auto")
        if setting != "auto":
            return [setting]
        if name in only:
            return only[name]
        grouped = (pin(strategy, "shard") or 1) > 1 or "shard" in rules.asked(strategy)
        free: dict[str, list[Any]] = {
            "zero": [zero for zero in range(4) if zero or not grouped],
            "pp_inside": [False] if virtual else [False, True],
            # The nodes that share a copy of the state; 0 for all.
            "shard": [0, 1, 8] if strategy.uses == "auto" and not virtual else [0],
            # Virtual GPUs share cores, so a bubble idles nothing.
            "pp_schedule": ["1f1b"] if virtual else ["1f1b", "interleaved", "zero_bubble"],
            "recompute": ["none", "selective", "full"],
            "sequence_parallel": [False] if name in self.refused else [False, True],
            "rows": [1] if "batching" in self.refused else [2**n for n in range(8)],
        }
        return [value for value in free[name] if value not in self.refused]

    def _shard(self, splits: Splits, nodes: Array) -> Array:
        if pin(self.strategy, "shard"):
            return nodes
        if "shard" in rules.asked(self.strategy):
            return self._hsdp(splits) + 0 * nodes
        within = np.maximum(nodes * splits.unit // (splits.tp * splits.cp), 1)
        return np.where(nodes > 0, np.gcd(splits.dp, within), splits.dp)

    def _hsdp(self, splits: Splits) -> Array:
        if shard := pin(self.strategy, "shard"):
            return shard + 0 * splits.dp
        on_a_node = splits.unit // (splits.tp * splits.cp)
        return np.vectorize(_hsdp_group, otypes=[int])(splits.dp, on_a_node)

    def _degrees(self, kind: str, free: Sequence[int], least: int = 1) -> Sequence[int]:
        if pinned := pin(self.strategy, kind):
            return [pinned]
        in_preset = self.strategy.uses == "auto" or kind in rules.asked(self.strategy)
        return free if in_preset and kind not in self.refused else [least]

    def _can_split(self, tp: int) -> bool:
        model = self.work.model
        if "kv_copies" in self.refused and tp > max(model.kv_heads, 1):
            return False
        return all(rules.splits_heads(tp, *heads) for heads in model.heads)

    def _worth_trying(self, total: int, also: int = 1) -> Sequence[int]:
        """Into how many parts to cut `total` things, or `also` things."""
        if self.floor.virtual:
            return range(1, min(max(total, 1), 256) + 1)
        return sorted(n for n in _cuts(total) | _cuts(also) if n <= max(total, 1))


@cache
def _cuts(total: int) -> frozenset[int]:
    """The fewest parts for each size of the largest, and numbers that fill nodes evenly."""
    sizes = np.arange(1, max(total, 1) + 1)
    fewest = set(np.unique(ceil_div(max(total, 1), sizes)).tolist())
    round_numbers = {odd * 2**n for odd in (1, 3, 5, 7) for n in range(total.bit_length())}
    return frozenset(fewest | round_numbers | {ceil_div(n, 8) * 8 for n in fewest})


def _divisors(number: int) -> list[int]:
    return [n for n in range(1, number + 1) if number % n == 0]


@cache
def _hsdp_group(dp: int, on_a_node: int) -> int:
    """The largest group inside a node that leaves at least two groups."""
    sizes = _divisors(dp)[1:-1]
    return max((size for size in sizes if size <= on_a_node), default=min(sizes, default=dp))


def _along(name: str, values: Sequence[Any]) -> Array:
    return np.array(values).reshape([-1 if axis == name else 1 for axis in (*OPTIONS, "split")])
