"""This module finds the workers, snapshot stores and nodes that are dead, frozen or stuck."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from orchestrator.cluster.heartbeats import Heartbeats
from orchestrator.cluster.nodes.discovery import alive_nodes
from orchestrator.cluster.worker_pool import WorkerHandle, WorkerPool
from orchestrator.protocol.reports import Report, StepFinished
from orchestrator.protocol.worker import Cause, Failure, Heartbeat

HANG_AFTER_STEPS = 10
"""A step counts as hung once it exceeds both the timeout and this many times the longest step."""
POLL_SECONDS = 0.05
Member = WorkerHandle | str
"""A member is a worker, or a snapshot store. A store is named by the id of its node."""


class HealthMonitor:
    """This class monitors the given workers, in rank order, and all snapshot stores of the pool."""

    def __init__(self, pool: WorkerPool, handles: Sequence[WorkerHandle], timeout_s: float) -> None:
        self._pool, self._handles, self.timeout_s = pool, handles, timeout_s
        self._nodes = {handle.node.id: handle.node for handle in handles}
        self._actors: dict[Member, Any] = {}
        self._heartbeats: Heartbeats[Member] = Heartbeats(timeout_s)
        self._answers: list[Heartbeat] = []
        self._no_answer = f"has not answered for {timeout_s:g} s"
        self._stuck_for = self.longest_step = 0.0
        self._longest_later_step = 0.0
        """This leaves out the first step, which may compile."""

    def observe(self, reports: Iterable[Report]) -> None:
        """Learns from rank 0's reports how many seconds a healthy step takes."""
        for seconds in (r.metrics["step_seconds"] for r in reports if isinstance(r, StepFinished)):
            if self.longest_step:
                self._longest_later_step = max(self._longest_later_step, seconds)
            self.longest_step = max(self.longest_step, seconds)

    def has_failure(self) -> bool:
        """Sends heartbeats without blocking, so call it often. Returns True on a loss or a hang."""
        heartbeats = self._heartbeats
        if heartbeats.pending:
            self._update_members()
            self._answers += [answer or Heartbeat() for answer in heartbeats.poll().values()]
        if self._answers and not heartbeats.pending:
            # While one rank compiles, all the others wait for it, and that is not a hang.
            stepping, since_compiling = zip(*self._answers, strict=True)
            self._stuck_for = max(self._stuck_for, min(max(stepping), *since_compiling))
            self._answers = []
        # Heartbeats go out in rounds, so that their answers describe all ranks at about one time.
        if heartbeats.is_due and not heartbeats.pending:
            self._update_members()
            heartbeats.beat(self._actors)
        return bool(heartbeats.dead or heartbeats.silent or self.find_hang())

    def find_hang(self) -> Failure | None:
        """Returns a failure if a step has taken too long, although every rank answers."""
        usual = self._longest_later_step or self.longest_step
        if self._stuck_for <= max(self.timeout_s, HANG_AFTER_STEPS * usual):
            return None
        return Failure("hang", f"A step had not ended after {self._stuck_for:.0f} s.")

    def check_all(self, call_worker: Callable[[Any], Any]) -> Failure | None:
        """Calls every member, removes the lost ones from the pool, and names what was lost."""
        heartbeats, self._answers = self._heartbeats, []
        self._update_members()
        for member, actor in self._actors.items():
            if not heartbeats.is_lost(member):
                call = actor.heartbeat.remote() if isinstance(member, str) else call_worker(actor)
                heartbeats.track({member: call})
        while True:
            heartbeats.poll(POLL_SECONDS)
            # Ray takes seconds to fail a call to a dead node, and `alive_nodes` knows at once.
            alive = alive_nodes()
            heartbeats.forget([m for m in heartbeats.pending if _node_of(m) not in alive])
            if not heartbeats.pending:
                break
        dead_nodes = set(map(_node_of, self._actors)) - alive.keys()
        silent_nodes = self._silent_nodes() - dead_nodes
        lost = [*heartbeats.dead, *heartbeats.silent]
        self._pool.remove_nodes(dead_nodes | silent_nodes)
        self._pool.kill(member for member in lost if isinstance(member, WorkerHandle))
        self._pool.stores.kill([member for member in lost if isinstance(member, str)])
        if dead_nodes:
            return self._node_failure("node_died", dead_nodes, "died")
        if silent_nodes:
            return self._node_failure("hang", silent_nodes, self._no_answer)
        return self._member_failure(lost) if lost else None

    def _silent_nodes(self) -> set[str]:
        """Returns the nodes that have a silent member and no member that answers."""
        answering = {_node_of(m) for m in self._actors if not self._heartbeats.is_lost(m)}
        silent = set(map(_node_of, self._heartbeats.silent)) - answering
        # If a node has only one member, the fault may lie with that process and not with the node.
        members = Counter(map(_node_of, self._actors))
        return {node for node in silent if members[node] > 1}

    def _node_failure(self, cause: Cause, nodes: set[str], what: str) -> Failure:
        more = f", and so did {len(nodes) - 1} more" if len(nodes) > 1 else ""
        detail = f"The {self._node_name(min(nodes))} {what}{more}."
        return Failure(cause, detail, frozenset(nodes), nodes_lost=True)

    def _member_failure(self, lost: list[Member]) -> Failure:
        first = min(lost, key=lambda member: isinstance(member, str))  # Workers come before stores.
        if isinstance(first, WorkerHandle):
            who = f"Rank {self._handles.index(first)} (process {first.pid} on {first.node})"
        else:
            who = f"The snapshot store on {self._node_name(first)}"
        nodes = frozenset(map(_node_of, lost))
        if reason := self._heartbeats.dead.get(first):
            return Failure("worker_died", f"{who} died: {reason}.", nodes)
        return Failure("hang", f"{who} is frozen: it {self._no_answer}.", nodes)

    def _node_name(self, node_id: str) -> str:
        return str(self._nodes.get(node_id, f"node {node_id[:8]}"))

    def _update_members(self) -> None:
        """Lists the members again, because snapshot stores start and die during a generation."""
        before, self._actors = self._actors, {handle: handle.actor for handle in self._handles}
        self._actors.update(self._pool.stores.started().items())
        replaced = [m for m in self._heartbeats.pending if self._actors.get(m) is not before[m]]
        self._heartbeats.forget(replaced)


def _node_of(member: Member) -> str:
    return member.node.id if isinstance(member, WorkerHandle) else member
