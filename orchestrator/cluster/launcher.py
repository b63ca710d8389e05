"""A launcher starts and kills actors. A training run's launcher makes them outlive their driver."""

import hashlib
import pickle
import threading
import time
import uuid
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from math import inf
from pathlib import PurePosixPath
from typing import Any, Self

import ray
from ray.exceptions import RayError

from orchestrator.cluster import lease, ray_internals
from orchestrator.cluster.actors import finished, on_node, results_by
from orchestrator.cluster.lease import LeaseTerms
from orchestrator.cluster.run_actor import FencedHandle, RunActor
from orchestrator.protocol.spec import TrainSpec
from orchestrator.record.claim import TakenOver
from orchestrator.record.folder import RunFolder

HEAD_SECONDS, KILL_SECONDS, POLL_SECONDS = 2.0, 10.0, 0.05
FRESH_SECONDS = 0.05
"""Before the driver changes anything on the cluster, it has read the run's epoch this recently."""
PAUSE_SECONDS = 2 * (lease.RENEW_SECONDS + HEAD_SECONDS)
"""A thread reads the epoch more often than this, unless the whole process has stood still."""
IDLE_SECONDS = 1.25 * lease.RENEW_SECONDS
"""Any call renews a lease. This outlasts the pause between heartbeats, so those are enough."""


class Launcher:
    """This launcher's actors end with the driver. `name` labels them in Ray's dashboard."""

    def __init__(self, name: str = "probe") -> None:
        self._prefix = f"orchestrator/{name}/{uuid.uuid4().hex[:4]}"
        self._numbers: dict[str, count[int]] = defaultdict(count)
        self._classes: dict[type, Any] = {}
        """Each of these is created only once, because Ray never frees an actor class."""
        self._terms: LeaseTerms | None = None

    def start(
        self, kind: type[RunActor], role: str, node_id: str, *args: Any, **options: Any
    ) -> Any:
        """Starts `kind(terms, *args)` on a node, with Ray's `options`, and returns its handle."""
        if kind not in self._classes:
            self._classes[kind] = ray.remote(max_concurrency=kind.THREADS)(kind)
        name = f"{self._prefix}/{role}-{next(self._numbers[role])}"
        actor_class = self._classes[kind].options(name=name, **on_node(node_id), **options)
        return actor_class.remote(self._terms, *args)

    def start_on_head(self, kind: type[RunActor], role: str) -> Any:
        """Starts an actor that must keep no other node from idling.

        Returns None unless the actor would be detached, on a cluster that may have an autoscaler.
        """
        return None

    def kill(self, actor: Any) -> None:
        ray.kill(actor)

    def check_in_charge(self, *, before_change: bool = False) -> None:
        """Raises `TakenOver` if another driver has the run. That needs detached actors."""

    def write_record(self, record: Any) -> bool:
        """Stores what a later driver needs to adopt the actors. Returns False if it could not."""
        return True


class DetachedLauncher(Launcher):
    """This launcher's actors outlive a driver that is killed. Its `with` block renews their leases.

    The run's epoch and the driver's record are kept by Ray's head, which the actors cannot outlive.
    A record is read only by a driver with the same `fingerprint` of the code and the config.
    """

    def __init__(
        self, spec: TrainSpec, folder: RunFolder, fingerprint: str, *, is_embedded: bool
    ) -> None:
        super().__init__()
        self._spec, self._folder, self._is_embedded = spec, folder, is_embedded
        self._fingerprint = fingerprint.encode()
        # A copy of a run's folder has the run's id too, but only one run can lock this folder.
        place = hashlib.sha256(str(spec.checkpoint_dir.folder).encode()).hexdigest()[:16]
        self._namespace = f"orchestrator-{place}"
        self._leased: set[FencedHandle] = set()
        self._renewals: dict[FencedHandle, Any] = {}
        self._owns_all = self._is_taken_over = False
        self._checked_at = -inf
        self._done = threading.Event()
        self.on_head_silent: Callable[[bool], None] = lambda _: None
        """A thread calls this with True if the head seems lost, and with False once it is back."""
        self._head_silent_seconds = 0.0
        self._thread = threading.Thread(target=self._renew_until_done, daemon=True)

    def __enter__(self) -> Self:
        """Takes the next epoch. From then on, an earlier driver can change nothing."""
        stored = ray_internals.read_from_head(self._namespace, "epoch", None)
        self._folder.check_not_taken_over()
        self.epoch = max(int(stored or 0), self._folder.last_epoch()) + 1
        ray_internals.write_to_head(self._namespace, "epoch", b"%d" % self.epoch, None)
        first = int(ray_internals.read_from_head(self._namespace, "first epoch", None) or 0)
        self._terms = LeaseTerms.of(self._spec, self.epoch, self._is_embedded, first)
        name = PurePosixPath(self._spec.config.run.dir or "").name
        self._prefix = f"orchestrator/{name}/{self._folder.run_id}_{self.epoch}"
        self._folder.fence = self._check_epoch
        self._thread.start()
        threading.Thread(target=self._watch_head, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        """Ends all of the run's actors, unless they are another driver's or are still saving."""
        try:
            if self._owns_all:
                with suppress(RayError):  # A head that is lost ends its actors too.
                    self._kill_all()
        finally:
            self._done.set()
            self._thread.join()

    def start(
        self, kind: type[RunActor], role: str, node_id: str, *args: Any, **options: Any
    ) -> Any:
        self.check_in_charge(before_change=True)
        options |= {"lifetime": "detached", "namespace": self._namespace}
        actor = FencedHandle(super().start(kind, role, node_id, *args, **options), self.epoch)
        self._leased.add(actor)
        return actor

    def start_on_head(self, kind: type[RunActor], role: str) -> Any:
        for node in [] if self._is_embedded else ray.nodes():
            if node["Alive"] and ray_internals.HEAD_RESOURCE in node["Resources"]:
                return self.start(kind, role, node["NodeID"])
        return None

    def kill(self, actor: Any) -> None:
        self.check_in_charge(before_change=True)
        self._leased.discard(actor)
        ray.kill(actor.plain_handle)

    def check_in_charge(self, *, before_change: bool = False) -> None:
        self._check_epoch(FRESH_SECONDS if before_change else PAUSE_SECONDS)
        self._folder.check_not_taken_over()

    def write_record(self, record: Any) -> bool:
        self._owns_all = True  # Until the controller has begun, adopted actors save by themselves.
        data = self._fingerprint + pickle.dumps(record)
        self.check_in_charge(before_change=True)
        with suppress(RayError):
            ray_internals.write_to_head(self._namespace, "record", data, HEAD_SECONDS)
            return True
        return False

    def read_record(self) -> Any:
        """Returns the last driver's record, or None unless it had the same code and config."""
        data = ray_internals.read_from_head(self._namespace, "record", None) or b""
        is_same = data.startswith(self._fingerprint)
        return pickle.loads(data.removeprefix(self._fingerprint)) if is_same else None

    def names(self) -> list[str]:
        """Lists the run's living actors, whichever driver has started them."""
        found: Any = ray.util.list_named_actors(all_namespaces=True)
        return [actor["name"] for actor in found if actor["namespace"] == self._namespace]

    def adopt(self, timeout_s: float) -> dict[str, list[FencedHandle]] | None:
        """Takes over the actors that answer in time, by role. Returns None if one is saving."""
        actors, answers = self._ask_all("renew", timeout_s)
        if not all(answers.values()):
            return None
        by_role = defaultdict(list)
        for name, actor in actors.items():
            by_role[name.rpartition("/")[2].rpartition("-")[0]].append(actor)
            self._leased.add(actor)
        return by_role

    def retire(self, timeout_s: float) -> None:
        """Has the actors of earlier drivers save and exit, and waits for that."""
        for name, actor in self._find().items():
            if f"/{self._folder.run_id}_" not in name:  # Its run never began, or has been removed.
                self.kill(actor)
        self._ask_all("retire", timeout_s)
        self._wait_until_none(lease.SAVE_SECONDS)
        self._kill_all()
        self._owns_all = True
        # Actors that were cut off may still save, and must not mix their shards with the new ones'.
        ray_internals.write_to_head(self._namespace, "first epoch", b"%d" % self.epoch, None)
        self._terms = LeaseTerms.of(self._spec, self.epoch, self._is_embedded, self.epoch)

    def _find(self) -> dict[str, FencedHandle]:
        actors = {}
        for name in sorted(self.names()):
            with suppress(ValueError):  # It has just died.
                actors[name] = FencedHandle(ray.get_actor(name, self._namespace), self.epoch)
        return actors

    def _ask_all(
        self, method: str, timeout_s: float
    ) -> tuple[dict[str, FencedHandle], dict[str, bool]]:
        """Sends this driver's terms. Returns the actors that answer, and kills the others."""
        actors, terms = self._find(), self._terms
        calls = {name: getattr(actors[name].plain_handle, method).remote(terms) for name in actors}
        deadline, answers = time.monotonic() + timeout_s, dict[str, bool]()
        while calls and time.monotonic() < deadline:
            ended = {name: calls.pop(name) for name in finished(calls, lease.RENEW_SECONDS)}
            answers |= results_by(ended, 0)
            for name in answers if calls else ():  # No lease may expire during this wait.
                actors[name].plain_handle.renew.remote(terms)
        for name in actors.keys() - answers.keys():
            self.kill(actors.pop(name))
        return actors, answers

    def _kill_all(self) -> None:
        self.check_in_charge(before_change=True)
        ray_internals.write_to_head(self._namespace, "record", None, HEAD_SECONDS)
        for actor in self._find().values():
            self.kill(actor)
        self._wait_until_none(KILL_SECONDS)  # A kill is lost if the driver exits before it is sent.

    def _wait_until_none(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self.names() and time.monotonic() < deadline:
            self.check_in_charge()
            time.sleep(POLL_SECONDS)

    def _check_epoch(self, max_age: float = PAUSE_SECONDS) -> None:
        is_connected = not self._done.is_set()
        if is_connected and time.monotonic() - self._checked_at > max_age:
            asked_at = time.monotonic()
            try:
                stored = ray_internals.read_from_head(self._namespace, "epoch", HEAD_SECONDS)
            except RayError:  # The folder's lock still keeps a second driver out.
                self._checked_at = time.monotonic()
            else:
                self._is_taken_over |= int(stored or 0) > self.epoch
                self._checked_at, self._head_silent_seconds = asked_at, 0.0
        if self._is_taken_over:
            raise TakenOver(self._folder.uri)

    def _renew_until_done(self) -> None:
        """Runs on a thread, so that a driver that is busy for minutes keeps its actors."""
        with suppress(TakenOver):
            while not self._done.wait(lease.TICK_SECONDS):
                self._renew_idle_actors()
                self._check_epoch(lease.RENEW_SECONDS)

    def _watch_head(self) -> None:
        """Runs on its own thread, because a call to a lost head can outlast its timeout."""
        was_silent = False
        while not self._done.wait(lease.TICK_SECONDS) and not self._is_taken_over:
            self._head_silent_seconds += lease.TICK_SECONDS  # A pause of this process is left out.
            if was_silent != (self._head_silent_seconds >= lease.HEAD_LOST_SECONDS):
                self.on_head_silent(was_silent := not was_silent)

    def _renew_idle_actors(self) -> None:
        """Calls each actor that has had no call lately, unless its last renewal is unanswered."""
        now, leased = time.monotonic(), self._leased.copy()
        unanswered = (self._renewals.keys() & leased) - set(finished(self._renewals))
        self._renewals = {actor: self._renewals[actor] for actor in unanswered}
        for actor in leased - unanswered:
            if now - actor.called_at > IDLE_SECONDS:
                self._renewals[actor] = actor.plain_handle.renew.remote(self._terms)
                actor.called_at = now
