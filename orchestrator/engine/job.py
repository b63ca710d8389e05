"""What the driver and a rank tell each other. Nothing here needs torch."""

import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from orchestrator.config.places import is_url
from orchestrator.config.schema import Config
from orchestrator.state.manifest import Progress
from orchestrator.state.shelf import Shelf
from strategies.kernels.options import FastPath, KernelOptions

if TYPE_CHECKING:
    from orchestrator.state.start import Start


@dataclass(frozen=True)
class Job:
    """A run, with every `auto` outside the strategy settled. The same under every layout."""

    config: Config
    start: "Start"
    tokens: Path
    steps: int
    shelf: Shelf
    frozen: frozenset[str]
    """Parameters that get no gradient, and so must not decay either."""
    held_out: Path | None = None
    kernels: KernelOptions = KernelOptions()

    @property
    def model(self) -> Any:
        """The `transformers` config."""
        return self.start.model

    def evaluates_at(self, step: int) -> bool:
        every = self.config.train.eval_every_steps
        every = -(-self.steps // 10) if every == "auto" else every
        return bool(self.held_out and (step == self.steps or (every and step % every == 0)))

    @property
    def seq_len(self) -> int:
        return int(self.config.data.seq_len)

    @property
    def offload_folder(self) -> Path:
        folder = self.config.strategy.offload_dir or self.config.run.dir or ""
        return Path(tempfile.gettempdir() if is_url(folder) else folder)

    @property
    def folders(self) -> list[Path]:
        """That each worker reads, and that can be sent to it."""
        return list(dict.fromkeys(filter(None, (self.tokens, self.held_out, self.start.weights))))

    def moved(self, where: Mapping[Path | None, Path]) -> "Job":
        """With those folders where this node has them."""
        start = replace(self.start, weights=where.get(self.start.weights, self.start.weights))
        tokens, held_out = (
            where.get(self.tokens, self.tokens),
            where.get(self.held_out, self.held_out),
        )
        return replace(self, start=start, tokens=tokens, held_out=held_out)


class LastSave(NamedTuple):
    """The run's newest checkpoint, from which the next one's turn is counted."""

    step: int
    seconds_ago: float


@dataclass(frozen=True)
class Ready:
    """Every rank holds its state, and training starts after this step."""

    step: int


@dataclass(frozen=True)
class Stepped:
    """A line of metrics.jsonl."""

    metrics: dict[str, Any]


@dataclass(frozen=True)
class Saved:
    """A sealed draft. The driver publishes it, having recorded every step that is in it."""

    draft: Path
    progress: Progress


@dataclass(frozen=True)
class Unsaved:
    """A draft that some rank could not write, as on a full disk."""

    draft: Path
    step: int
    reason: str


@dataclass(frozen=True)
class Protected:
    """The plan's first snapshot is whole."""


@dataclass(frozen=True)
class Unprotected:
    """Snapshots have stopped, so a failure would go back further than the last step."""

    reason: str


@dataclass(frozen=True)
class KernelsDropped:
    """Fast paths that failed on some rank, with the reasons. No rank uses them any more."""

    reasons: dict[FastPath, str]


@dataclass(frozen=True)
class Straggling:
    rank: int
    ratio: float
    """Of its time to that of its peers."""


Report = Ready | Stepped | Saved | Unsaved | Protected | Unprotected | KernelsDropped | Straggling


class Halted(Exception):
    """The driver has called this generation off."""


class SnapshotRefused(Exception):
    """A snapshot could not be stored. The message gives the reason and the remedy."""


class TrainingError(Exception):
    """Training cannot go on, and the message says why without a traceback."""
