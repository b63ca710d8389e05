"""This module finds the workers, snapshot stores and nodes that are dead, frozen or stuck."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from orchestrator.cluster import frozen_stacks, hangs
from orchestrator.cluster.actors import results_by
from orchestrator.cluster.heartbeats import Heartbeats
from orchestrator.cluster.nodes.discovery import alive_nodes
from orchestrator.cluster.worker_pool import WorkerHandle, WorkerPool
from orchestrator.protocol.liveness import Heartbeat, Inspection
from orchestrator.protocol.reports import Report, StepFinished
from orchestrator.protocol.worker import Cause, Failure

POLL_SECONDS = 0.05
FROZEN_STACKS_SECONDS = 3
"""A recovery waits at most this long for the stacks of a worker that does not answer."""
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
        self._seconds_hung = self.longest_step = 0.0
        self.failures_in_a_row = 0

    def observe(self, reports: Iterable[Report]) -> None:
        """Learns from rank 0's reports how many seconds a healthy step takes."""
        for seconds in (r.metrics["step_seconds"] for r in reports if isinstance(r, StepFinished)):
            self.longest_step = max(self.longest_step, seconds)

    def has_failure(self) -> bool:
        """Sends heartbeats without blocking, so call it often. Returns True on a loss or a hang."""
        heartbeats = self._heartbeats
        if heartbeats.pending:
            self._update_members()
            self._answers += [answer or Heartbeat() for answer in heartbeats.poll().values()]
        if self._answers and not heartbeats.pending:
            if not (self._seconds_hung or heartbeats.dead or heartbeats.silent):
                self._seconds_hung = hangs.seconds_hung(
                    self._answers, self.timeout_s, self.failures_in_a_row
                )
            self._answers = []
        # Heartbeats go out in rounds, so that their answers describe all ranks at about one time.
        if heartbeats.is_due and not heartbeats.pending:
            self._update_members()
            heartbeats.beat(self._actors)
        return bool(heartbeats.dead or heartbeats.silent or self._seconds_hung)

    def check_all(self, call_worker: Callable[[Any], Any]) -> Failure | None:
        """Calls every member, removes the lost and stuck ones from the pool, and names them."""
        is_hung = bool(self._seconds_hung or self._heartbeats.silent)
        inspections = self._inspect() if is_hung else {}  # `call_worker` may end the ranks' waits.
        self._call_members(call_worker)
        dead_nodes = set(map(_node_of, self._actors)) - alive_nodes().keys()
        silent_nodes = self._silent_nodes() - dead_nodes
        inspections |= self._inspect_frozen(dead_nodes | silent_nodes)
        failure = self._remove_lost(dead_nodes, silent_nodes)
        if not failure and not self._seconds_hung:
            return None
        processes = [
            hangs.RankProcess(h.node.id, self._name(n)) for n, h in enumerate(self._handles)
        ]
        if not failure:
            failure = hangs.describe_hang(self._seconds_hung, inspections, processes)
            self._pool.kill(self._handles[rank] for rank in failure.ranks)
        if failure.cause != "hang" or not inspections:
            return failure
        return replace(failure, stacks=hangs.format_stacks(failure, inspections, processes))

    def _inspect(self) -> dict[int, Inspection]:
        """Asks the ranks that are not lost what they are doing."""
        heartbeats = self._heartbeats
        answering = {
            handle: rank
            for rank, handle in enumerate(self._handles)
            if not heartbeats.is_lost(handle)
        }
        heartbeats.track({handle: handle.actor.inspect.remote() for handle in answering})
        answers = self._wait_for_answers()
        return {rank: answers[handle] for handle, rank in answering.items() if handle in answers}

    def _inspect_frozen(self, lost_nodes: set[str]) -> dict[int, Inspection]:
        calls = {
            rank: frozen_stacks.request(handle.node.id, handle.pid)
            for rank, handle in enumerate(self._handles)
            if handle in self._heartbeats.silent and handle.node.id not in lost_nodes
        }
        answers = results_by(calls, time.monotonic() + FROZEN_STACKS_SECONDS)
        return {rank: Inspection(stacks=text) for rank, text in answers.items()}

    def _call_members(self, call_worker: Callable[[Any], Any]) -> None:
        heartbeats, self._answers = self._heartbeats, []
        self._update_members()
        for member, actor in self._actors.items():
            if not heartbeats.is_lost(member):
                call = actor.heartbeat.remote() if isinstance(member, str) else call_worker(actor)
                heartbeats.track({member: call})
        self._wait_for_answers()

    def _wait_for_answers(self) -> dict[Member, Any]:
        heartbeats, answers = self._heartbeats, dict[Member, Any]()
        while True:
            answers |= heartbeats.poll(POLL_SECONDS)
            # Ray takes seconds to fail a call to a dead node, and `alive_nodes` knows at once.
            alive = alive_nodes()
            heartbeats.forget([m for m in heartbeats.pending if _node_of(m) not in alive])
            if not heartbeats.pending:
                return answers

    def _remove_lost(self, dead_nodes: set[str], silent_nodes: set[str]) -> Failure | None:
        lost = [*self._heartbeats.dead, *self._heartbeats.silent]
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
        ranks = self._silent_ranks() if cause == "hang" else ()
        return Failure(cause, detail, frozenset(nodes), nodes_lost=True, ranks=ranks)

    def _member_failure(self, lost: list[Member]) -> Failure:
        first = min(lost, key=lambda member: isinstance(member, str))  # Workers come before stores.
        if isinstance(first, WorkerHandle):
            who = self._name(self._handles.index(first))
        else:
            who = f"The snapshot store on {self._node_name(first)}"
        nodes = frozenset(map(_node_of, lost))
        if reason := self._heartbeats.dead.get(first):
            return Failure("worker_died", f"{who} died: {reason}.", nodes)
        detail = f"{who} is frozen: it {self._no_answer}."
        return Failure("hang", detail, nodes, ranks=self._silent_ranks())

    def _silent_ranks(self) -> tuple[int, ...]:
        return tuple(
            rank for rank, handle in enumerate(self._handles) if handle in self._heartbeats.silent
        )

    def _name(self, rank: int) -> str:
        return f"Rank {rank} (process {self._handles[rank].pid} on {self._handles[rank].node})"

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
