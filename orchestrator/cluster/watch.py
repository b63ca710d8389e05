"""Finding out which workers and nodes are dead, frozen or stuck.

A pulse is answered on a thread of its own. So a rank that is busy with a long load or save answers,
and only a process that has stopped altogether does not.
"""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import ray

from orchestrator.cluster.actors import PULSE_SECONDS, finished, why_dead
from orchestrator.cluster.crew import Crew, Hand
from orchestrator.cluster.inventory import living_nodes
from orchestrator.cluster.orders import Failure, Pulse
from orchestrator.engine.job import Report, Stepped

STEPS_OF_PATIENCE = 10
Member = Hand | str
"""A worker, or the holder of that node."""


class Watch:
    def __init__(self, crew: Crew, hands: Sequence[Hand], patience: float) -> None:
        self._crew, self._hands, self.patience = crew, hands, patience
        self._nodes = {hand.node.id: hand.node for hand in hands}
        self._actors: dict[Member, Any] = {}
        self._pulses: dict[Member, Any] = {}
        self._sent_at = -float("inf")
        self._dead: dict[Member, str] = {}
        self._silent: set[Member] = set()
        self._answers: list[Pulse] = []
        self._stuck_for = self.longest_step = 0.0
        self._longest_later_step = 0.0
        """This leaves out the first step, which may compile."""

    def note(self, reports: Iterable[Report]) -> None:
        for seconds in (r.metrics["step_seconds"] for r in reports if isinstance(r, Stepped)):
            if self.longest_step:
                self._longest_later_step = max(self._longest_later_step, seconds)
            self.longest_step = max(self.longest_step, seconds)

    def sees_trouble(self) -> bool:
        waited = time.monotonic() - self._sent_at
        if self._pulses:
            self._update_members()
        self._answers += [ray.get(call) or Pulse() for call in self._answered(self._pulses, 0)]
        if self._answers and not self._pulses:
            # While one rank compiles, all the others wait for it, and that is no hang.
            stepping, since_compiling = zip(*self._answers, strict=True)
            self._stuck_for = max(self._stuck_for, min(max(stepping), *since_compiling))
            self._answers = []
        if self._pulses and waited > self.patience:
            self._silent |= self._pulses.keys()
        elif not self._pulses and waited > min(PULSE_SECONDS, self.patience / 4):
            self._update_members()
            self._pulses = {member: actor.pulse.remote() for member, actor in self._actors.items()}
            self._sent_at = time.monotonic()
        return bool(self._dead or self._silent or self.stall())

    def stall(self) -> Failure | None:
        """Every rank answers, and yet the step does not end."""
        usual = self._longest_later_step or self.longest_step
        if self._stuck_for <= max(self.patience, STEPS_OF_PATIENCE * usual):
            return None
        return Failure("hang", f"A step had not ended after {self._stuck_for:.0f} s.")

    def roll_call(self, ask: Callable[[Any], Any]) -> Failure | None:
        """Asks every worker. Gives up those that are lost, and says who they were."""
        self._update_members()
        calls = {
            member: ask(actor) if isinstance(member, Hand) else actor.pulse.remote()
            for member, actor in self._actors.items()
            if member not in self._dead and member not in self._silent
        }
        deadline = time.monotonic() + self.patience
        while True:
            self._answered(calls, 0.05)
            # Ray takes seconds to fail a call to a dead node. Its port says so at once.
            living = living_nodes()
            calls = {m: call for m, call in calls.items() if _node_of(m) in living}
            if not calls or time.monotonic() > deadline:
                break
        self._silent |= calls.keys()
        gone = {_node_of(member) for member in self._actors} - living.keys()
        answering = self._actors.keys() - self._silent - self._dead.keys()
        silent = {_node_of(m) for m in self._silent} - set(map(_node_of, answering)) - gone
        # A lone worker with no holder beside it says nothing about its node.
        members = Counter(map(_node_of, self._actors))
        silent = {node for node in silent if members[node] > 1}
        lost = [*self._dead, *self._silent]
        self._crew.give_up(gone | silent)
        self._crew.dismiss(member for member in lost if isinstance(member, Hand))
        self._crew.holders.dismiss([member for member in lost if isinstance(member, str)])
        return self._name(gone, silent, lost)

    def _name(self, gone: set[str], silent: set[str], lost: list[Member]) -> Failure | None:
        quiet = f"has not answered for {self.patience:g} s"
        if gone:
            return Failure("node_died", self._each(gone, "died"), frozenset(gone), gone=True)
        if silent:
            return Failure("hang", self._each(silent, quiet), frozenset(silent), gone=True)
        if not lost:
            return None
        first = min(lost, key=lambda member: isinstance(member, str))
        who = f"The holder of snapshots on {self._node(_node_of(first))}"
        if isinstance(first, Hand):
            who = f"Rank {self._hands.index(first)} (process {first.pid} on {first.node})"
        nodes = frozenset(map(_node_of, lost))
        if first in self._dead:
            return Failure("worker_died", f"{who} died: {self._dead[first]}.", nodes)
        return Failure("hang", f"{who} is frozen: it {quiet}.", nodes)

    def _each(self, nodes: set[str], what: str) -> str:
        more = f", and so did {len(nodes) - 1} more" if len(nodes) > 1 else ""
        return f"The {self._node(min(nodes))} {what}{more}."

    def _node(self, node_id: str) -> str:
        return str(self._nodes.get(node_id, f"node {node_id[:8]}"))

    def _update_members(self) -> None:
        """Holders come and go in the course of a generation."""
        before, self._actors = self._actors, {hand: hand.actor for hand in self._hands}
        self._actors.update(self._crew.holders.started().items())
        self._pulses = {
            m: call for m, call in self._pulses.items() if self._actors.get(m) is before[m]
        }

    def _answered(self, calls: dict[Member, Any], wait_seconds: float) -> list[Any]:
        """Takes the finished calls out, notes the deaths, and returns the others."""
        done = {member: calls.pop(member) for member in finished(calls, wait_seconds)}
        self._dead |= {member: why for member, call in done.items() if (why := why_dead(call))}
        return [call for member, call in done.items() if member not in self._dead]


def _node_of(member: Member) -> str:
    return member.node.id if isinstance(member, Hand) else member
