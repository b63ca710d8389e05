"""What the planner answers."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from orchestrator.planner.estimate import FIELDS, Estimate
from orchestrator.planner.hardware import GIB, Node
from orchestrator.planner.snapshots import SnapshotMemory, snapshot_memory, snapshots_problem
from strategies import Layout


@dataclass(frozen=True)
class Plan:
    estimate: Estimate
    reason: str
    cluster: tuple[Node, ...]
    """Every node that there was to choose from."""
    runners_up: tuple[Estimate, ...] = ()
    steps: int | None = None
    """Of the run, where they are known."""

    @property
    def layout(self) -> Layout:
        return self.estimate.layout

    @property
    def nodes(self) -> tuple[Node, ...]:
        """The node of each rank."""
        return self.estimate.nodes

    @property
    def has_host_room(self) -> bool:
        """For snapshots, and for the copy that a checkpoint is written from in the background."""
        return not self.snapshots_problem

    @cached_property
    def snapshot_memory(self) -> list[SnapshotMemory]:
        return snapshot_memory(self.estimate)

    @cached_property
    def snapshots_problem(self) -> str | None:
        """Why the run takes no snapshots, and the remedy."""
        problem = snapshots_problem(self.estimate, self.snapshot_memory)
        return problem and (
            "There is no room for snapshots, so a failure goes back to the last checkpoint: "
            + problem
        )

    def ranks_by_node(self) -> dict[Node, list[int]]:
        """Idle nodes too."""
        ranks: dict[str, list[int]] = {node.id: [] for node in self.cluster}
        for rank, node in enumerate(self.nodes):
            ranks[node.id].append(rank)
        in_order = sorted(self.cluster, key=lambda node: ranks[node.id] or [self.layout.gpus])
        return {node: ranks[node.id] for node in in_order}

    def to_dict(self) -> dict[str, Any]:
        """As `plan --json` prints it, and as `plan.json` holds it."""
        room, work = self.estimate.pool.floor.gpu_memory, self.estimate.work
        store = max(need.store for need in self.snapshot_memory)
        staging = max(need.staging for need in self.snapshot_memory)
        return self.estimate.to_dict() | {
            "reason": self.reason,
            "virtual": self.estimate.pool.floor.virtual,
            "kernels": self.estimate.kernels,
            "work": {
                "parameters": work.model.parameters,
                "layers": len(work.model.layers),
                "global_batch": work.global_batch,
                "seq_len": work.seq_len,
            },
            "room_gib": room / GIB if room < float("inf") else None,
            "snapshots_gib": store / GIB if self.has_host_room else None,
            "staging_gib": staging / GIB if self.has_host_room else None,
            "snapshots_problem": self.snapshots_problem,
            "steps": self.steps,
            "total_seconds": self.steps and self.steps * self.estimate.step_seconds,
            "overrides": overrides(self.layout),
            "nodes": [
                {"node": n.id, "host": n.host, "gpu": n.gpu, "gpus": n.gpus}
                | {"links": n.links, "ranks": ranks}
                for n, ranks in self.ranks_by_node().items()
            ],
            "runners_up": [other.to_dict() for other in self.runners_up],
        }


def overrides(layout: Layout) -> list[str]:
    """That pin every field of the layout."""
    names = (*FIELDS, "offload")
    return [f"strategy.{name}={str(getattr(layout, name)).lower()}" for name in names]
