"""What the driver and a worker tell each other."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from orchestrator.engine.job import Job, LastSave
from orchestrator.state.ledger import Part, Whole
from orchestrator.state.manifest import Damaged
from strategies import Layout

Cause = Literal[
    "worker_died",
    "node_died",
    "hang",
    "out_of_memory",
    "hardware",
    "unreadable",
    "error",
    "bad_request",
]


@dataclass(frozen=True)
class Failure:
    cause: Cause
    detail: str
    nodes: frozenset[str] = frozenset()
    """That are to blame."""
    gone: bool = False
    """Those nodes are dead or silent."""
    time: float = 0.0
    in_collective: bool = False
    """The rank only lost its peers. The cause is likely to be elsewhere."""
    damage: Damaged | None = None
    """What made a checkpoint unreadable."""
    gpu: str | None = None
    """For a `hardware` failure, this is Ray's id of the GPU on the one node in `nodes`."""
    program_trace: str | None = None
    """For a `hardware` failure that a bug could also explain, this is the rank's traceback."""
    in_library: bool = False
    """A library such as cuBLAS or NCCL ran out of memory, and not torch's allocator."""

    @property
    def is_final(self) -> bool:
        """It would only happen again."""
        return self.cause in ("error", "bad_request")


class Pulse(NamedTuple):
    """A worker's answer to a heartbeat."""

    step_seconds: float = 0.0
    """The current step has taken this long. It is 0 in a phase that may take any time."""
    seconds_since_compiling: float = float("inf")


@dataclass(frozen=True)
class Seat:
    """A worker's place in one generation of process groups."""

    generation: int
    layout: Layout
    rank: int
    address: str | tuple[str, int]


@dataclass(frozen=True)
class Orders:
    """What every rank of one generation is told."""

    job: Job
    origin: Path | Whole | None
    """A checkpoint, a state in the holders' memory, or the start of the run."""
    attempt: str
    has_host_room: bool
    """For snapshots, and for the copy that a checkpoint is written from in the background."""
    last_save: LastSave | None = None
    holders: dict[str, Any] = field(default_factory=dict)
    """By node."""


@dataclass(frozen=True)
class Ending:
    """How a rank's work ended."""

    failure: Failure | None = None
    result: Any = None
    offer: Part | None = None
