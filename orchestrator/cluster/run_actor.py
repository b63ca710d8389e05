"""Workers and snapshot stores derive from `RunActor`, which refuses the calls of an old driver.

Each driver of a run has an *epoch*, which is higher than that of every earlier driver.
"""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ray

from orchestrator.cluster.lease import DriverLease, Holder, LeaseTerms


class OldEpoch(Exception):
    """A later driver than the caller has adopted this actor."""


class RunActor:
    """An actor with `terms` is detached, and holds a lease. One without ends with its driver."""

    THREADS = 2
    """The actor answers this many calls at the same time."""

    def __init__(
        self,
        terms: LeaseTerms | None = None,
        holder: Holder | None = None,
        at_exit: Callable[[], None] = lambda: None,
    ) -> None:
        self._changed = threading.Condition()
        """This is notified when the epoch rises. A subclass may notify it for its own reasons."""
        self._lease = DriverLease(terms, holder, at_exit) if terms else None

    @property
    def _epoch(self) -> int:
        return self._lease.terms.epoch if self._lease else 0

    def renew(self, terms: LeaseTerms) -> bool:
        """Renews the lease, and raises the epoch to that of `terms`. See `DriverLease.renew`."""
        assert self._lease
        with self._changed:
            self._changed.notify_all()
            return self._lease.renew(terms)

    def retire(self, terms: LeaseTerms) -> bool:
        """Makes the actor save and exit, for a driver that cannot adopt it."""
        assert self._lease
        if is_accepted := self.renew(terms):
            self._lease.expire("a new driver could not adopt them")
        return is_accepted

    def deliver(self, epoch: int, method: str, *args: Any, **keywords: Any) -> Any:
        """Calls a method for the driver with this epoch, which also renews the lease."""
        self._check_epoch(epoch)
        if self._lease:
            self._lease.extend()
        return getattr(self, method)(*args, **keywords)

    def node_id(self) -> str:
        return ray.get_runtime_context().get_node_id()

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        """Waits, but ends at an adoption. Otherwise each dead driver's call would keep a thread."""
        with self._changed:
            epoch = self._epoch
            self._changed.wait_for(lambda: condition() or self._epoch != epoch)
        self._check_epoch(epoch)

    def _check_epoch(self, epoch: int) -> None:
        if epoch < self._epoch:
            raise OldEpoch(f"The call has epoch {epoch}, and the actor has epoch {self._epoch}.")


class FencedHandle:
    """The driver uses this as it would an actor's handle. Every call then carries its epoch."""

    def __init__(self, handle: Any, epoch: int) -> None:
        self.plain_handle, self._epoch = handle, epoch
        self.called_at = time.monotonic()

    def __getattr__(self, method: str) -> "_FencedMethod":
        if method.startswith("_"):
            raise AttributeError(method)
        self.called_at = time.monotonic()  # The caller is about to send the call.
        return _FencedMethod(self.plain_handle.deliver, self._epoch, method)

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker gets the plain handle, as it goes on using a store under later drivers."""
        return _same, (self.plain_handle,)


@dataclass(frozen=True)
class _FencedMethod:
    deliver: Any
    epoch: int
    name: str

    def options(self, **options: Any) -> "_FencedMethod":
        return _FencedMethod(self.deliver.options(**options), self.epoch, self.name)

    def remote(self, *args: Any, **keywords: Any) -> Any:
        return self.deliver.remote(self.epoch, self.name, *args, **keywords)


def _same(handle: Any) -> Any:
    return handle
