"""Puts a rank's share of the state where it outlives the rank, as often as that stays cheap."""

import threading
import time
import uuid
from collections import deque
from collections.abc import Container, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import Any, Protocol

from numpy.typing import NDArray

from orchestrator.engine.job import SnapshotRefused
from orchestrator.engine.staging import Staged
from orchestrator.engine.trainer import Trainer
from orchestrator.state.boxes import Box
from orchestrator.state.ledger import Extent, Moment, Part
from orchestrator.state.snapshot import array_of, extent_of, in_batches

SHARE_OF_TIME = {"cuda": 0.02, "cpu": 0.004}
"""The share of its time that a rank may spend copying snapshots to the host.

It is lower on a virtual GPU, because sending the copies on takes the same cores.
"""
RECENT_STEPS = 64
RETRY_SECONDS = 10.0
REASON_BYTES = 512
_Parcel = tuple[list[Box], tuple[Extent, ...]]


class Vault(Protocol):
    """Memory that outlives this process, with a copy that outlives its node.

    Both methods raise `SnapshotRefused` if a part cannot be stored.
    """

    def keep(self, part: Part, arrays: list[NDArray[Any]], oldest: Moment | None) -> None:
        """Returns once the arrays may be changed. What is older than `oldest` is dropped."""

    def is_busy(self) -> bool:
        """False once all that it was given is safe."""


class Snapshots:
    """State on a GPU goes through the stager, and a thread gives it to the vault.

    State on the host goes straight to the vault, because staging it would be a second copy.
    """

    def __init__(self, trainer: Trainer, vault: Vault, generation: int) -> None:
        self.vault, self._trainer, self._generation = vault, trainer, generation
        self.recent: deque[dict[str, Any]] = deque(maxlen=RECENT_STEPS)
        self.last: Moment | None = None
        """The newest snapshot that is complete or on its way."""
        self.refusal = ""
        """Why this rank's share of that snapshot could not be stored."""
        self._complete: Moment | None = None
        self._refusals_in_a_row = 0
        self._costs: deque[float] = deque(maxlen=3)
        self._idle_since = self._retry_at = 0.0
        own, stager = trainer.own_state, trainer.stager
        self._own = _parcels(own)
        self._host_copy = stager.allocate(own) if stager.is_async else None
        self._thread = ThreadPoolExecutor(1, "snapshots")
        self._sending: Future[float] | None = None
        self._closed = threading.Event()
        numbers = sum(box.data.numel() for box in trainer.boxes(once=True))
        self._total = round(sum(trainer.tell_all(numbers)[0]))

    def is_due(self) -> bool:
        now, share = time.monotonic(), SHARE_OF_TIME[self._trainer.grid.device.type]
        if now < self._retry_at or (self._host_copy and not self._host_copy.is_ready()):
            return False
        return (now - self._idle_since) * share >= min(self._costs, default=0)

    def take(self) -> None:
        """All ranks call this together, and only when their last one is safe.

        It waits for the staging memory if that is not pinned yet, which `is_due` avoids.
        """
        self.wait_until_sent()
        if self.last != self._complete:
            self._complete, self._refusals_in_a_row = self.last, 0
        trainer = self._trainer
        header = self._part((), with_metrics=trainer.grid.rank == 0)
        if self._host_copy:
            staged = trainer.stage(self._host_copy)
            work = staged, self.vault, header, self._complete, self._closed
            self._sending = self._thread.submit(_send_staged, *work)
        else:
            # Virtual GPUs share cores, and to wait for one while a peer computes is no loss.
            clock = time.process_time if trainer.grid.device.type == "cpu" else time.monotonic
            started, parcels = clock(), self._own + _parcels(trainer.buffers(once=True))
            try:
                _send(parcels, self.vault, header, self._complete)
            except SnapshotRefused as error:
                self.refusal = str(error)
            self._note_cost(clock() - started)
        self.last, self._idle_since = header.moment, time.monotonic()

    def wait_until_sent(self) -> None:
        """Returns once the vault has been given all of the last snapshot."""
        sending, self._sending = self._sending, None
        try:
            if sending:
                self._note_cost(sending.result())
        except SnapshotRefused as error:
            self.refusal = str(error)

    def is_busy(self) -> bool:
        """Whether the last snapshot is still on its way. It never waits."""
        try:
            if not (busy := bool(self._sending and not self._sending.done())):
                self.wait_until_sent()
                busy = self.vault.is_busy()
        except SnapshotRefused as error:
            self.refusal, busy = str(error), False
        if busy:  # The interval starts afterwards, so the network is not busy all the time.
            self._idle_since = time.monotonic()
        return busy

    def abandon(self) -> str | None:
        """All ranks call this together once any has a `refusal`. A later snapshot tries again.

        Returns the reason at the second refusal in a row. The first is not reported, because a
        failure that the driver is about to handle causes one too.
        """
        refusal, self.refusal = self.refusal, ""
        self.last, self._retry_at = self._complete, time.monotonic() + RETRY_SECONDS
        self._refusals_in_a_row += 1
        if self._refusals_in_a_row != 2:
            return None
        # The driver reads only rank 0's reports, so the text travels in a collective.
        columns = self._trainer.tell_all(*refusal.encode()[:REASON_BYTES].ljust(REASON_BYTES))
        texts = (bytes(map(int, text)).strip() for text in zip(*columns, strict=True))
        return next(filter(None, texts)).decode(errors="ignore")

    def close(self) -> None:
        """Stops the work in the background. `offer` and `hand_over` still work."""
        self._closed.set()
        if self._host_copy:
            self._host_copy.cancel()

    def offer(self) -> Part | None:
        """Every box that this rank has. None if it was stopped in the middle of an update."""
        if not self._trainer.is_intact:
            return None
        return self._part(tuple(map(extent_of, self._offered())), with_metrics=True)

    def hand_over(self, numbers: Container[int]) -> None:
        """Gives those of the offered boxes to the vault. The driver checks what has arrived."""
        boxes = (box for n, box in enumerate(self._offered()) if n in numbers)
        header = self._part((), with_metrics=True)
        with suppress(SnapshotRefused):
            for batch in self._trainer.stager.in_turn(list(in_batches(boxes))):
                _send(_parcels(batch), self.vault, header, None)

    def _offered(self) -> list[Box]:
        """They are cut as the snapshots are, so that the two can complete each other."""
        return [*(box for box, _ in self._trainer.shares), *self._trainer.buffers()]

    def _note_cost(self, seconds: float) -> None:
        if self._complete:  # The first snapshot also opens connections, and touches fresh memory.
            self._costs.append(seconds)

    def _part(self, extents: tuple[Extent, ...], with_metrics: bool) -> Part:
        progress, recent = self._trainer.progress, tuple(self.recent if with_metrics else ())
        moment = Moment(progress.step, self._generation)
        return Part(uuid.uuid4().hex, moment, extents, progress, self._total, recent)


def _parcels(boxes: Iterable[Box]) -> list[_Parcel]:
    return [(batch, tuple(map(extent_of, batch))) for batch in in_batches(boxes)]


def _send(parcels: Iterable[_Parcel], vault: Vault, header: Part, oldest: Moment | None) -> None:
    for boxes, extents in parcels:
        part = replace(header, name=uuid.uuid4().hex, extents=extents)
        vault.keep(part, list(map(array_of, boxes)), oldest)


def _send_staged(
    staged: Staged, vault: Vault, header: Part, oldest: Moment | None, closed: threading.Event
) -> float:
    """Returns the seconds that the copy took, which is the longest that an update waited for it.

    It holds no reference to the trainer, so a slow vault cannot keep the GPU's memory in use.
    """
    started = time.monotonic()
    boxes = staged()
    seconds = time.monotonic() - started
    _send((parcel for parcel in _parcels(boxes) if not closed.is_set()), vault, header, oldest)
    return seconds
