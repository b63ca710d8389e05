"""The one value that says how a run is split, and the arithmetic of its ranks."""

from dataclasses import asdict, dataclass
from typing import Any, Literal, NamedTuple

Schedule = Literal["gpipe", "1f1b", "interleaved", "zero_bubble"]
Recompute = Literal["none", "selective", "full"]
Offload = Literal["none", "cpu", "disk"]
Feature = Literal[
    "training",
    "batching",
    "packing",
    "by_document",
    "pp",
    "tp",
    "kv_copies",
    "sequence_parallel",
    "cp",
    "ep",
    "zero_bubble",
    "selective",
    "full",
]
"""What is checked on a model before a run relies on it. The last two are kinds of recompute."""


class Position(NamedTuple):
    """A rank's index along each axis, from the outermost axis to the innermost.

    The ranks of a TP group, which talks the most, are consecutive and share a node.
    """

    pp: int
    dp: int
    cp: int
    tp: int


@dataclass(frozen=True, kw_only=True)
class Layout:
    """How the model and the batch are split. No field changes the mathematics of a step."""

    dp: int = 1
    pp: int = 1
    tp: int = 1
    cp: int = 1
    ep: int = 1
    zero: int = 0
    shard: int = 1
    """How many replicas share one copy of the state. Fewer than `dp` is HSDP."""
    micro_batch: int = 1
    sequence_parallel: bool = False
    pp_schedule: Schedule = "1f1b"
    recompute: Recompute = "none"
    offload: Offload = "none"
    stages: tuple[int, ...]
    """How many layers each stage has. Stage `i` runs on pipeline rank `i % pp`."""

    def __post_init__(self) -> None:
        if self.dp % self.shard or self.dp % self.ep or len(self.stages) % self.pp:
            raise ValueError(f"shard and ep must divide dp, and pp the number of stages: {self}")

    @property
    def gpus(self) -> int:
        return self.dp * self.pp * self.tp * self.cp

    @property
    def slices(self) -> int:
        """Into how many parts a sequence is cut between layers."""
        return self.cp * (self.tp if self.sequence_parallel else 1)

    def position(self, rank: int) -> Position:
        rank, tp = divmod(rank, self.tp)
        rank, cp = divmod(rank, self.cp)
        pp, dp = divmod(rank, self.dp)
        return Position(pp, dp, cp, tp)

    def describe(self, rank: int) -> str:
        at = self.position(rank)
        return f"rank {rank}: replica {at.dp}, stage {at.pp}, TP {at.tp}" + f", CP {at.cp}" * (
            self.cp > 1
        )

    def layers_of(self, stage: int) -> range:
        first = sum(self.stages[:stage])
        return range(first, first + self.stages[stage])

    def stages_of(self, pp_rank: int) -> range:
        return range(pp_rank, len(self.stages), self.pp)

    def layers_on(self, pp_rank: int) -> list[int]:
        return [layer for stage in self.stages_of(pp_rank) for layer in self.layers_of(stage)]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"stages": list(self.stages)}

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "Layout":
        fields = fields | {"stages": tuple(fields["stages"])}
        return cls(**fields)

    def __str__(self) -> str:
        degrees = {"DP": self.dp, "PP": self.pp, "TP": self.tp, "CP": self.cp}
        split = " × ".join(f"{name} {n}" for name, n in degrees.items() if n > 1) or "No split"
        extras = {
            f"ZeRO-{self.zero}": self.zero > 0,
            f"state shared by {self.shard} replicas": 1 < self.shard < self.dp,
            f"EP {self.ep}": self.ep > 1,
            f"the {self.pp_schedule} schedule": self.pp > 1 and self.pp_schedule != "1f1b",
            "sequence parallelism": self.sequence_parallel,
            f"{self.recompute} recompute": self.recompute != "none",
            f"{self.offload} offload": self.offload != "none",
        }
        in_use = ", ".join(text for text, used in extras.items() if used)
        return f"{split} with {in_use}" if in_use else split


def portion(total: int, parts: int, index: int) -> range:
    """Part `index` of `range(total)`, cut into parts whose lengths differ by at most one."""
    return range(total * index // parts, total * (index + 1) // parts)
