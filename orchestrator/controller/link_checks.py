"""This module decides when the nodes probe their links, and turns the results into events."""

from collections.abc import Callable, Collection
from math import inf
from typing import TYPE_CHECKING

from orchestrator.controller import partition
from orchestrator.controller.clock import Clock
from orchestrator.controller.events import LinksProbed, TrainingEnded
from orchestrator.controller.state import ControllerState
from orchestrator.planner.hardware import Node
from orchestrator.protocol.worker import Failure

if TYPE_CHECKING:
    from orchestrator.controller.ray_cluster import RayCluster

POLL_SECONDS = 0.1
MIN_INTERVAL_SECONDS, CONNECTIONS_PER_SECOND = 2.0, 20
"""While nodes are left out, the pause between two probes keeps each node within this rate."""
STALL_SHARE_OF_TIMEOUT, STALL_STEPS = 0.25, 3
"""A run stalls if no step ends for this share of the hang timeout, and for this many step times."""
CUTS_TO_END_TRAINING = 2
"""A congested link may fail one probe, so it takes this many in a row to end a generation."""


class LinkChecker:
    """This class probes at a stall or a hang, before a plan adds nodes, and during a partition.

    `candidates` returns the nodes that a plan could use if no link were cut. Of those, a probe
    covers only the ones that the run has used or wanted, because the cluster may be shared.
    """

    def __init__(
        self,
        cluster: "RayCluster",
        clock: Clock,
        candidates: Callable[[ControllerState], list[Node]],
    ) -> None:
        self._cluster, self._prober, self._clock = cluster, cluster.monitor.links, clock
        self._candidates = candidates
        self._nodes: dict[str, Node] = {}  # These are the nodes of the latest probe.
        self._is_probing = self.is_checking_new_nodes = False
        self._cuts_in_a_row = 0  # This counts the probes that found the running plan cut.
        self._repeat_at, self._stalls_at = 0.0, inf
        self._progress: object = None

    def check_new_nodes(self, state: ControllerState, nodes: Collection[str]) -> None:
        """Starts a probe in the background, if the next plan has nodes that the last one lacks."""
        self.is_checking_new_nodes = not (state.plan and state.plan.nodes.issuperset(nodes))
        if self.is_checking_new_nodes:
            self._start(state, nodes)

    def poll(
        self, state: ControllerState, wait_seconds: float = 0
    ) -> LinksProbed | TrainingEnded | None:
        """Starts a probe in the background if one is due, and returns its event once it ends."""
        is_repeat_due = state.health.cut_off and self._clock.now() >= self._repeat_at
        if (self._has_stalled(state) or is_repeat_due) and not self._is_probing:
            self._start(state)
        if not (probe := self._result(wait_seconds)):
            return None
        if not (state.is_generation_running and partition.cuts_plan(state, probe)):
            self._cuts_in_a_row = 0
            return probe
        self._cuts_in_a_row += 1
        if self._cuts_in_a_row < CUTS_TO_END_TRAINING:
            self._start(state)
            return None
        # Which part to keep depends on the ranks' state, which is known once they have stopped.
        return TrainingEnded()

    def diagnose(
        self, state: ControllerState, failure: Failure | None, handle: Callable[[LinksProbed], None]
    ) -> Failure | None:
        """Probes and waits, if a cut link may have ended the generation. Returns the failure."""
        cuts, self._cuts_in_a_row = self._cuts_in_a_row, 0
        if cuts >= CUTS_TO_END_TRAINING:
            failure = failure or partition.CUT
        if not failure or not (cuts or partition.may_be_a_cut(failure)):
            return failure
        self._start(state)
        while not (probe := self._result(POLL_SECONDS)):
            pass
        if any(probe.unreachable.values()):
            probe = probe._replace(state_held=self._cluster.state_held(state.max_step))
        handle(probe)
        return partition.explain(state, failure, probe)

    def relay_state(self, state: ControllerState) -> None:
        """Moves the state in memory away from the nodes that are left out, if there are any."""
        far = state.health.cut_off
        if far and (near := [node.id for node in self._candidates(state) if node.id not in far]):
            self._cluster.relay_state(near, far, state.max_step)

    def _start(self, state: ControllerState, more: Collection[str] = ()) -> None:
        in_plan = state.plan.nodes if state.plan else ()
        wanted = {*self._nodes, *in_plan, *state.health.cut_off, *more}
        self._nodes = {node.id: node for node in self._candidates(state) if node.id in wanted}
        self._prober.start(self._nodes.keys())
        self._is_probing = True

    def _result(self, wait_seconds: float) -> LinksProbed | None:
        if not self._is_probing or (unreachable := self._prober.poll(wait_seconds)) is None:
            return None
        self._is_probing = self.is_checking_new_nodes = False
        pause = max(MIN_INTERVAL_SECONDS, len(self._nodes) / CONNECTIONS_PER_SECOND)
        self._repeat_at = self._clock.now() + pause
        if not any(unreachable.values()):
            self._prober.release()
        return LinksProbed(self._nodes, unreachable)

    def _has_stalled(self, state: ControllerState) -> bool:
        """Returns True when a generation stalls, and again after each further hang timeout."""
        now, timeout_s = self._clock.now(), state.elastic.hang_timeout_s
        if self._progress != (progress := (state.generation, state.phase, state.step)):
            seconds = max(STALL_SHARE_OF_TIMEOUT * timeout_s, STALL_STEPS * state.step_seconds)
            self._progress, self._stalls_at = progress, now + seconds
        if has_stalled := state.is_generation_running and now >= self._stalls_at:
            self._stalls_at = now + timeout_s
        return has_stalled
