"""A run's actors outlive their driver. Each holds a lease, and exits when no driver renews it."""

import fcntl
import os
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

import ray

from orchestrator.cluster import ray_internals
from orchestrator.protocol.lease import CLUSTER_ENDING, HOLDERS_LOCK, SAVE_SECONDS
from orchestrator.protocol.spec import TrainSpec
from orchestrator.state.checkpoint_dir import LocalCheckpointDir

RENEW_SECONDS, TICK_SECONDS = 1.0, 0.2
SILENT_SECONDS = 3 * RENEW_SECONDS
"""A driver that has not renewed a lease for this long may be gone. No lease expires sooner."""
DEFAULT_TIMEOUT_SECONDS = 120.0
HEAD_CHECK_SECONDS = 2.0
HEAD_LOST_SECONDS, HEAD_LOST_UNDER_DRIVER_SECONDS = 8.0, 20.0
"""The head counts as lost after the first of these if the driver is silent too, and otherwise
after the second. Ray ends a node's processes a minute after the node has lost the head."""


@dataclass(frozen=True)
class LeaseTerms:
    """The driver sends these with `renew`, so a driver that adopts an actor replaces them."""

    epoch: int
    job_id: str  # This is Ray's id of the driver.
    timeout_s: float  # With 0, the lease lasts until Ray says that the driver has ended.
    checkpoint_dir: LocalCheckpointDir | None = None
    first_epoch: int = 0
    """The driver with this epoch started the first of the actors, and later ones adopted them."""

    @staticmethod
    def of(
        spec: TrainSpec | None, epoch: int, is_embedded: bool = False, first_epoch: int = 0
    ) -> "LeaseTerms":
        """Returns this driver's terms. Actors without a `spec` have nothing to save or to adopt."""
        job_id = ray.get_runtime_context().get_job_id()
        if not spec:
            return LeaseTerms(epoch, job_id, 0)
        timeout_s = spec.config.elastic.orphan_timeout_s
        if timeout_s == "auto":
            timeout_s = 0 if is_embedded else DEFAULT_TIMEOUT_SECONDS
        return LeaseTerms(epoch, job_id, timeout_s, spec.checkpoint_dir, first_epoch)


class Expiry(NamedTuple):
    reason: str  # This is a clause for a message to the user.
    is_head_lost: bool = False


class Holder(Protocol):
    """This is the part of an actor that has training state. The lease's threads call it."""

    def keep_checkpoints(self, terms: LeaseTerms) -> None:
        """Seals the checkpoints that wait for a driver. It is called while the driver is silent."""

    def save(self, terms: LeaseTerms, expiry: Expiry) -> None:
        """Saves the state without the driver and the head. The actor exits afterwards."""


@dataclass
class Silence:
    """This is what an actor knows about its driver and about Ray's head."""

    driver_seconds: float = 0.0
    head_seconds: float = 0.0
    has_driver_ended: bool = False
    is_cluster_ending: bool = False

    def add(self, seconds: float) -> None:
        """Counts the time since the last call. Time in which this process stood still is not
        counted, because the answers that arrived meanwhile have not been read yet."""
        self.driver_seconds += min(seconds, RENEW_SECONDS)
        self.head_seconds += min(seconds, RENEW_SECONDS)

    @property
    def is_driver_silent(self) -> bool:
        return self.driver_seconds >= SILENT_SECONDS

    def expiry(self, timeout_s: float) -> Expiry | None:
        is_silent = self.is_driver_silent
        if self.head_seconds >= (
            HEAD_LOST_SECONDS if is_silent else HEAD_LOST_UNDER_DRIVER_SECONDS
        ):
            return Expiry("Ray's head was lost", is_head_lost=True)
        if self.is_cluster_ending or (self.has_driver_ended and not timeout_s):
            return Expiry("the driver had ended")
        if is_silent and 0 < timeout_s <= self.driver_seconds:
            return Expiry(f"no driver had answered for {timeout_s:g} s")
        return None


class DriverLease:
    """An actor creates this once. When it expires, `holder` saves, and the process exits.

    `at_exit` may use Ray's head, so it is skipped if the head is lost.
    """

    def __init__(
        self,
        terms: LeaseTerms,
        holder: Holder | None = None,
        at_exit: Callable[[], None] = lambda: None,
    ) -> None:
        self.terms, self.silence = terms, Silence()
        self.expiry: Expiry | None = None
        self._holder, self._at_exit = holder, at_exit
        self._lock = threading.Lock()
        self._session = Path(ray_internals.session_folder())
        with suppress(OSError):  # Only the embedded cluster needs the lock, and its disk has locks.
            self._holders_lock = (self._session / HOLDERS_LOCK).open("a")
            fcntl.flock(self._holders_lock, fcntl.LOCK_SH)
        for work in (self._watch, self._check_head):
            threading.Thread(target=work, name="lease", daemon=True).start()

    def renew(self, terms: LeaseTerms) -> bool:
        """Returns False if the lease has expired, or if a later driver has taken it over."""
        with self._lock:
            if self.expiry or terms.epoch < self.terms.epoch:
                return False
            self.terms = terms
            self.silence.driver_seconds, self.silence.has_driver_ended = 0.0, False
            return True

    def extend(self) -> None:
        """Notes that the driver of the present terms has called, which counts as a renewal."""
        with self._lock:
            self.silence.driver_seconds = 0.0

    def expire(self, reason: str) -> None:
        """Makes the actor save and exit now. `reason` is a clause, as in `Expiry`."""
        with self._lock:
            self.expiry = self.expiry or Expiry(reason)

    def _watch(self) -> None:
        sealing: threading.Thread | None = None
        while not self.expiry:
            started = time.monotonic()
            time.sleep(TICK_SECONDS)
            with self._lock:
                self.silence.add(time.monotonic() - started)
                self.silence.is_cluster_ending = (self._session / CLUSTER_ENDING).exists()
                self.expiry = self.expiry or self.silence.expiry(self.terms.timeout_s)
            is_sealing = sealing and sealing.is_alive()
            if self._holder and self.silence.is_driver_silent and not is_sealing:
                sealing = _start(self._holder.keep_checkpoints, self.terms)
        try:
            with suppress(OSError):
                print(
                    f"This actor saves what it holds and exits: {self.expiry.reason}.", flush=True
                )
            if self._holder:
                if sealing:
                    sealing.join(SILENT_SECONDS)
                _start(self._holder.save, self.terms, self.expiry).join(SAVE_SECONDS)
            if not self.expiry.is_head_lost:
                _start(self._at_exit).join(HEAD_LOST_SECONDS)
        finally:
            os._exit(0)  # Ray's own way to end an actor waits for its running calls.

    def _check_head(self) -> None:
        """Runs on its own thread, because a call to a lost head can outlast its timeout."""
        while True:
            terms, has_ended = self.terms, False
            with suppress(Exception):  # Ray raises several kinds of error for a silent head.
                if self.silence.is_driver_silent and not terms.timeout_s:
                    has_ended = ray_internals.has_job_ended(terms.job_id, HEAD_CHECK_SECONDS)
                else:
                    ray_internals.ping_head(HEAD_CHECK_SECONDS)
                with self._lock:
                    self.silence.head_seconds = 0.0
                    self.silence.has_driver_ended = has_ended and terms.job_id == self.terms.job_id
            time.sleep(HEAD_CHECK_SECONDS)


def _start(work: Callable[..., None], *args: object) -> threading.Thread:
    """Runs `work` on a thread that the caller can give up waiting for. An error is only logged."""

    def run() -> None:
        try:
            work(*args)
        except Exception:
            with suppress(OSError):  # The node's disk may be full.
                traceback.print_exc()

    (thread := threading.Thread(target=run, name="lease", daemon=True)).start()
    return thread
