"""Putting a rank's boxes where they outlive it, as often as that stays cheap."""

import time
import uuid
from collections import deque
from collections.abc import Container, Iterable
from typing import Any, Protocol

from numpy.typing import NDArray

from orchestrator.engine.trainer import Trainer
from orchestrator.state.boxes import Box
from orchestrator.state.ledger import Moment, Part
from orchestrator.state.snapshot import array_of, extent_of, in_batches

SHARE_OF_TIME = 0.015
"""That ranks may stall for snapshots. Sending the copies on takes about as much again."""
RECENT_STEPS = 64


class Vault(Protocol):
    """Memory that outlives this process, with a copy that outlives its node."""

    def keep(self, part: Part, arrays: list[NDArray[Any]]) -> None:
        """Returns once the arrays may be changed."""

    def is_busy(self) -> bool:
        """False once all that it was given is safe."""

    def drop_before(self, moment: Moment) -> None: ...


class Snapshots:
    def __init__(self, trainer: Trainer, vault: Vault, generation: int) -> None:
        self.vault, self._trainer, self._generation = vault, trainer, generation
        self.recent: deque[dict[str, Any]] = deque(maxlen=RECENT_STEPS)
        self.last: Moment | None = None
        self._costs: deque[float] = deque(maxlen=3)
        self._taken_at = 0.0
        own = sum(box.data.numel() for box in trainer.boxes(once=True))
        self._total = round(sum(trainer.tell_all(own)[0]))

    def is_due(self) -> bool:
        """By the cheapest of the last few: the others waited for something else too."""
        return (time.monotonic() - self._taken_at) * SHARE_OF_TIME >= min(self._costs, default=0)

    def take(self) -> None:
        """All ranks call this together, and only when their last one is safe."""
        started = time.monotonic()
        if self.last:
            self.vault.drop_before(self.last)
        self._keep(self._trainer.boxes(once=True), with_metrics=self._trainer.grid.rank == 0)
        self._taken_at = time.monotonic()
        if self.last:  # the first also opens connections, and touches fresh memory
            self._costs.append(self._taken_at - started)
        self.last = self._moment

    def offer(self) -> Part | None:
        """Every box that this rank has. None if it was stopped in the middle of an update."""
        return self._part(self._trainer.boxes(), True) if self._trainer.is_intact else None

    def hand_over(self, numbers: Container[int]) -> None:
        """Those of the boxes on offer."""
        boxes = (box for n, box in enumerate(self._trainer.boxes()) if n in numbers)
        self._keep(boxes, with_metrics=True)

    @property
    def _moment(self) -> Moment:
        return Moment(self._trainer.progress.step, self._generation)

    def _keep(self, boxes: Iterable[Box], *, with_metrics: bool) -> None:
        for batch in in_batches(boxes):
            self.vault.keep(self._part(batch, with_metrics), list(map(array_of, batch)))

    def _part(self, boxes: Iterable[Box], with_metrics: bool) -> Part:
        extents, recent = tuple(map(extent_of, boxes)), tuple(self.recent if with_metrics else ())
        return Part(
            uuid.uuid4().hex, self._moment, extents, self._trainer.progress, self._total, recent
        )
