"""Putting a rank's boxes where they outlive it, as often as that stays cheap."""

import time
import uuid
from collections import deque
from collections.abc import Container, Iterable
from typing import Any, Protocol

from numpy.typing import NDArray

from orchestrator.engine.trainer import Trainer
from orchestrator.state.boxes import Box
from orchestrator.state.ledger import Extent, Moment, Part
from orchestrator.state.snapshot import array_of, extent_of, in_batches

SHARE_OF_TIME = {"cuda": 0.02, "cpu": 0.004}
"""That a rank may spend on snapshots. Sending the copies on takes a virtual GPU's cores too."""
RECENT_STEPS = 64
_Parcel = tuple[list[Box], tuple[Extent, ...]]


class Vault(Protocol):
    """Memory that outlives this process, with a copy that outlives its node."""

    def keep(self, part: Part, arrays: list[NDArray[Any]], oldest: Moment | None) -> None:
        """Returns once the arrays may be changed. What is older than `oldest` is dropped."""

    def is_busy(self) -> bool:
        """False once all that it was given is safe."""


class Snapshots:
    def __init__(self, trainer: Trainer, vault: Vault, generation: int) -> None:
        self.vault, self._trainer, self._generation = vault, trainer, generation
        self.recent: deque[dict[str, Any]] = deque(maxlen=RECENT_STEPS)
        self.last: Moment | None = None
        self._costs: deque[float] = deque(maxlen=3)
        self._taken_at = 0.0
        self._own = _parcels(trainer.boxes(once=True))
        own = sum(box.data.numel() for boxes, _ in self._own for box in boxes)
        self._total = round(sum(trainer.tell_all(own)[0]))

    def is_due(self) -> bool:
        share = SHARE_OF_TIME[self._trainer.grid.device.type]
        return (time.monotonic() - self._taken_at) * share >= min(self._costs, default=0)

    def take(self) -> None:
        """All ranks call this together, and only when their last one is safe."""
        # Virtual GPUs share cores, and to wait for one while a peer computes is no loss.
        clock = time.process_time if self._trainer.grid.device.type == "cpu" else time.monotonic
        started = clock()
        self._keep(self._own, self.last, with_metrics=self._trainer.grid.rank == 0)
        if self.last:  # the first also opens connections, and touches fresh memory
            self._costs.append(clock() - started)
        self.last, self._taken_at = self._moment, time.monotonic()

    def offer(self) -> Part | None:
        """Every box that this rank has. None if it was stopped in the middle of an update."""
        if not self._trainer.is_intact:
            return None
        return self._part(tuple(map(extent_of, self._trainer.boxes())), with_metrics=True)

    def hand_over(self, numbers: Container[int]) -> None:
        """Those of the boxes on offer."""
        boxes = (box for n, box in enumerate(self._trainer.boxes()) if n in numbers)
        self._keep(_parcels(boxes), None, with_metrics=True)

    @property
    def _moment(self) -> Moment:
        return Moment(self._trainer.progress.step, self._generation)

    def _keep(self, parcels: list[_Parcel], oldest: Moment | None, *, with_metrics: bool) -> None:
        for boxes, extents in parcels:
            self.vault.keep(self._part(extents, with_metrics), list(map(array_of, boxes)), oldest)

    def _part(self, extents: tuple[Extent, ...], with_metrics: bool) -> Part:
        progress, recent = self._trainer.progress, tuple(self.recent if with_metrics else ())
        return Part(uuid.uuid4().hex, self._moment, extents, progress, self._total, recent)


def _parcels(boxes: Iterable[Box]) -> list[_Parcel]:
    return [(batch, tuple(map(extent_of, batch))) for batch in in_batches(boxes)]
