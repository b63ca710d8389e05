"""This module asks the autoscaler for GPUs, and withdraws the request if the driver is gone."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from ray.exceptions import RayError

from orchestrator.cluster.heartbeats import Heartbeats
from orchestrator.cluster.launcher import Launcher
from orchestrator.cluster.lease import LeaseTerms
from orchestrator.cluster.nodes import discovery
from orchestrator.cluster.run_actor import RunActor

ROLE = "request"


class GpuRequestActor(RunActor):
    """A run that waits for GPUs has no worker, so the lease for its request has its own actor."""

    def __init__(self, terms: LeaseTerms) -> None:
        super().__init__(terms, at_exit=partial(discovery.request_gpus, 0))

    def heartbeat(self) -> None:
        return


class GpuRequest:
    """This is the driver's side. `adopted` has a dead driver's actor, if that is still alive."""

    def __init__(self, launcher: Launcher, gpus: int = 0, adopted: Sequence[Any] = ()) -> None:
        self._launcher, self.gpus = launcher, gpus
        self._heartbeats: Heartbeats[str] = Heartbeats()
        self._has_answered = False
        self._actor = adopted[0] if adopted else launcher.start_on_head(GpuRequestActor, ROLE)

    def set(self, gpus: int) -> None:
        self._launcher.check_in_charge(before_change=True)
        discovery.request_gpus(gpus)
        self.gpus = gpus

    def restore_if_withdrawn(self) -> None:
        """Asks again if the actor has ended, as it does when the driver stands still too long."""
        if not self._actor or not self._heartbeats.is_due:
            return
        self._has_answered |= bool(self._heartbeats.poll())
        if self._heartbeats.dead and self._has_answered:  # Otherwise the head cannot run it at all.
            with suppress(RayError):  # The head does not answer, so the next call tries again.
                self._launcher.kill(self._actor)
                self.set(self.gpus)
                self._actor = self._launcher.start_on_head(GpuRequestActor, ROLE)
                self._heartbeats.forget([ROLE])
                self._has_answered = False
        self._heartbeats.beat({ROLE: self._actor} if self._actor else {})
