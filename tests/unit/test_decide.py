"""The controller's state machine and failure policy, called directly as pure functions."""

import json
from dataclasses import replace

from orchestrator.config.schema import ElasticConfig
from orchestrator.controller import events, failure_policy
from orchestrator.controller.decide import decide
from orchestrator.controller.failure_policy import DropNodes, QuarantineNode, Retry
from orchestrator.controller.state import ActivePlan, ControllerState, NodeHealth
from orchestrator.protocol.reports import StateRestored
from orchestrator.protocol.worker import Failure
from strategies import Layout
from tests.support.planning import virtual

NODES = frozenset({"node0"})
PLAN = ActivePlan(Layout(stages=(1,)), NODES, frozenset({"virtual GPU"}), 1.0, True, True)
TRAINING = ControllerState(100, ElasticConfig(max_restarts=1000), "", "training", plan=PLAN)


def after(state, *happenings, now=0.0):
    for event in happenings:
        state, _ = decide(state, event, now)
    return state


def recovery_from(failure):
    return events.TrainingEnded(), events.GenerationStopped(failure), events.SnapshotCollected(None)


def lost(node, cause="node_died"):
    return Failure(cause, "It is lost.", frozenset({node}), nodes_lost=True)


def test_the_policy_returns_its_decisions_as_values():
    state = replace(TRAINING, phase="planning", health=NodeHealth(node_failures={"node0": 2}))
    died, silent = Failure("worker_died", "It died.", NODES), lost("node0", "hang")
    retry, quarantine = failure_policy.on_failure(state, died, 0)
    assert retry == Retry(died, failures_in_a_row=1, flaps=0, no_growth_until=0)
    assert isinstance(quarantine, QuarantineNode) and quarantine.node == "node0"
    assert failure_policy.on_failure(state, silent, 0)[1:] == [DropNodes(NODES, may_return=True)]


def test_a_state_that_lacks_a_newer_field_gets_its_default():
    fields = json.loads(TRAINING.to_json())
    del fields["damaged_steps"], fields["health"]["flaps"]
    assert ControllerState.from_json(json.dumps(fields)) == TRAINING


def test_a_silent_node_is_not_used_even_if_it_is_the_last():
    assert after(TRAINING, *recovery_from(lost("node0", "hang"))).health.usable(virtual(2), 1) == []


def test_a_flapping_node_is_taken_back_ever_more_rarely():
    """The node is there for 20 s of every 30, for an hour."""
    state, growths, is_in_use = TRAINING, 0, False
    for now in range(3600):
        node = f"node {now // 30}"
        if now % 30 == 20 and is_in_use:
            state, is_in_use = after(state, *recovery_from(lost(node)), now=now), False
        elif now % 30 < 20 and not is_in_use and now >= state.health.no_growth_until:
            state = after(state, events.ResizeWanted(frozenset({node}), True), now=now)
            growths, is_in_use = growths + 1, True
    assert 5 < growths < 15
    health = after(state, *recovery_from(lost("another")), now=10_000).health
    assert health.no_growth_until < 10_000 and not health.flaps


def test_redone_steps_that_are_kept_count_as_progress():
    state = TRAINING
    for restored_step, failures in [(10, 1), (10, 2), (4, 3), (7, 0)]:
        restart = events.GenerationStarted(PLAN), StateRestored(restored_step)
        state = after(state, *recovery_from(Failure("hang", "It hangs.")), *restart)
        assert state.failures_in_a_row == failures


def test_a_signal_before_the_state_is_restored_does_not_wait_for_a_step():
    state, actions = decide(replace(TRAINING, phase="starting"), events.StopRequested(15), 0)
    assert (state.phase, actions) == ("stopping", [])
    assert after(state, events.GenerationStopped(None)).phase == "finished"
