"""Which nodes a plan may use, and which of them each rank runs on."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from orchestrator.planner.hardware import Node, Speeds
from strategies import Layout


class Floor(NamedTuple):
    """The least that some nodes have. Work is split evenly, so the weakest sets the pace."""

    gpus: int
    gpu_memory: float
    host_memory: float
    speeds: Speeds
    virtual: bool

    @classmethod
    def of(cls, node: Node) -> "Floor":
        return cls(node.gpus, node.gpu_memory, node.host_memory, node.speeds, node.virtual)

    def meet(self, other: "Floor") -> "Floor":
        return Floor(
            min(self.gpus, other.gpus),
            min(self.gpu_memory, other.gpu_memory),
            min(self.host_memory, other.host_memory),
            Speeds(*map(min, self.speeds, other.speeds)),
            self.virtual,
        )


@dataclass(frozen=True)
class Pool:
    """All the nodes that reach a floor, the largest first."""

    floor: Floor
    nodes: tuple[Node, ...]

    def units(self, tp: int) -> dict[int, int]:
        """How many ranks the pool takes, by how many in a row are sure to share a node.

        A unit holds whole TP groups. A smaller one is worth having only if it uses more GPUs.
        """
        sizes = Counter(node.gpus for node in self.nodes)
        largest = self.floor.gpus // tp * tp
        found: dict[int, int] = {}
        for unit in (unit for unit in range(largest, 0, -tp) if largest % unit == 0):
            ranks = sum(size // unit * unit * count for size, count in sizes.items())
            if all(larger % unit or more < ranks for larger, more in found.items()):
                found[unit] = ranks
        return found

    def place(self, layout: Layout, unit: int, *, pp_inside: bool) -> tuple[Node, ...]:
        """The node of each rank. Neighbours differ in TP, then in CP, then in DP or in PP."""
        slots = [node for node in self.nodes for _ in range(node.gpus // unit * unit)]
        if not pp_inside:
            return tuple(slots[: layout.gpus])
        return tuple(
            slots[((p.dp * layout.pp + p.pp) * layout.cp + p.cp) * layout.tp + p.tp]
            for p in map(layout.position, range(layout.gpus))
        )


def pools(nodes: Sequence[Node]) -> list[Pool]:
    """One for every choice of kinds of node. A cluster of like nodes is a single pool."""
    kinds: dict[Floor, list[Node]] = defaultdict(list)
    for node in sorted((node for node in nodes if node.gpus), key=lambda node: -node.gpus):
        kinds[Floor.of(node)].append(node)
    floors: dict[Floor, None] = {}
    for kind in kinds:
        floors |= dict.fromkeys([kind, *(kind.meet(floor) for floor in floors)])
    return [
        Pool(floor, tuple(n for kind in kinds if floor.meet(kind) == floor for n in kinds[kind]))
        for floor in floors
    ]


def capacity(nodes: Sequence[Node], tp: int) -> int:
    """How many ranks the nodes can take in whole TP groups."""
    return sum(node.gpus // tp * tp for node in nodes)
