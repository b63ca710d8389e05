"""A heartbeat is a Ray call that shows whether an actor or a node is alive.

Training workers, workers that warm up, snapshot stores and silent nodes are all checked with this
module. An actor answers heartbeats on a separate thread. So a rank that is busy with a long load or
save still answers, and only a process that has stopped altogether does not.
"""

import time
from collections.abc import Hashable, Iterable, Mapping
from math import inf
from typing import Any, Generic, TypeVar

import ray
from ray.exceptions import RayError

from orchestrator.cluster.actors import death_reason, finished

INTERVAL_SECONDS, MIN_BEATS_PER_TIMEOUT = 1.0, 4
Key = TypeVar("Key", bound=Hashable)


class Heartbeats(Generic[Key]):
    """This class tracks at most one unanswered heartbeat for each target. It starts no thread."""

    def __init__(self, timeout_s: float = inf) -> None:
        self.pending: dict[Key, tuple[Any, float]] = {}
        """This maps a target to its unanswered call, and the time at which the call was sent."""
        self.dead: dict[Key, str] = {}
        """This maps each target whose heartbeat failed to the reason."""
        self.silent: set[Key] = set()
        """These targets gave no answer within `timeout_s`."""
        self._timeout_s = timeout_s
        self._interval_s = min(INTERVAL_SECONDS, timeout_s / MIN_BEATS_PER_TIMEOUT)
        self._last_beat_at = -inf

    @property
    def is_due(self) -> bool:
        return time.monotonic() - self._last_beat_at > self._interval_s

    def is_lost(self, key: Key) -> bool:
        return key in self.dead or key in self.silent

    def beat(self, actors: Mapping[Key, Any]) -> None:
        """Calls `heartbeat` on each actor that is not lost and has no unanswered heartbeat."""
        ready = [key for key in actors if key not in self.pending and not self.is_lost(key)]
        self.track({key: actors[key].heartbeat.remote() for key in ready})
        self._last_beat_at = time.monotonic()

    def track(self, calls: Mapping[Key, Any]) -> None:
        """Uses Ray calls that the caller has just made as the heartbeats of their targets."""
        self.pending |= {key: (call, time.monotonic()) for key, call in calls.items()}

    def poll(self, wait_seconds: float = 0) -> dict[Key, Any]:
        """Returns the answers that are new, and updates `dead` and `silent`."""
        answers = {}
        now = time.monotonic()  # Read first, so a paused driver cannot make a target look silent.
        for key in finished({key: call for key, (call, _) in self.pending.items()}, wait_seconds):
            try:
                answers[key] = ray.get(self.pending.pop(key)[0])
            except RayError as error:
                self.dead[key] = death_reason(error)
        for key, (_, sent_at) in list(self.pending.items()):
            if now - sent_at > self._timeout_s:
                del self.pending[key]
                self.silent.add(key)
        return answers

    def forget(self, keys: Iterable[Key]) -> None:
        """Stops waiting for these targets, and no longer counts them as dead or silent."""
        for key in keys:
            self.pending.pop(key, None)
            self.dead.pop(key, None)
            self.silent.discard(key)
