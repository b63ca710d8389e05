"""What the run decides when something happens, as pure functions."""

from collections import Counter
from dataclasses import replace
from unittest.mock import Mock

import pytest

from orchestrator import Config, RunFailed, UserError, load_config
from orchestrator.cluster.inventory import Stock
from orchestrator.cluster.orders import Failure
from orchestrator.config.schema import ElasticConfig
from orchestrator.control import policy
from orchestrator.control.history import LEFT_OUT_SECONDS, History
from orchestrator.control.stop import Stop
from orchestrator.control.supervisor import Supervisor
from orchestrator.planner.choose import ClusterTooSmall
from tests.support.planning import MAIN, WORK, degrees, llama, real, virtual, work

ELASTIC = ElasticConfig()
EIGHT_B = work(llama(32, (32, 8)), 64, 4096)


def test_in_mid_run_pins_are_preferences_unless_they_are_kept():
    pinned = replace(MAIN, dp=2, pp=2, tp=2)
    first = policy.replan(WORK, virtual(4, 4), pinned, ELASTIC).layout
    after = policy.replan(WORK, virtual(4), pinned, ELASTIC, first)
    assert degrees(after) == (1, 2, 2)
    assert "dp from 2 to 1" in policy.noting_changes(after, first).reason
    assert policy.replan(WORK, virtual(4, 4, 4), pinned, ELASTIC, first).layout == first
    for elastic, began in [(ElasticConfig(keep_pins=True), first), (ELASTIC, None)]:
        with pytest.raises(ClusterTooSmall) as refused:
            policy.replan(WORK, virtual(4), pinned, elastic, began)
        assert refused.value.gpus == 8


def test_fewer_gpus_step_a_preset_down_to_offload_last_and_more_step_it_back_up():
    zero1 = load_config(["strategy=zero1"]).strategy
    first = policy.replan(EIGHT_B, real("a100_80", 2), zero1, ELASTIC)
    four, one, back = (
        policy.replan(EIGHT_B, nodes, zero1, ELASTIC, first.layout)
        for nodes in (real("a100_80", 1, 3), real("a100_80", 1, 1), real("a100_80", 2))
    )
    assert four.layout.zero > 1 and (four.layout.offload, one.layout.offload) == ("none", "cpu")
    assert back.layout == first.layout
    assert policy.is_worth_a_resize(back, one) and not policy.is_worth_a_resize(back, first)


def test_each_miss_lowers_the_estimate_that_is_trusted_by_the_cheapest_means_first():
    pins = ["strategy=zero1", "strategy.micro_batch=2", "strategy.recompute=none"]
    strategy, nodes, history = load_config(pins).strategy, real("h200", 1), History()
    plans = [policy.replan(EIGHT_B, nodes, strategy, ELASTIC)]
    while plans[-1].layout.offload == "none":
        history.ran_out(nodes, plans[-1].estimate.memory["peak"])
        plans.append(
            policy.replan(EIGHT_B, history.usable(nodes, 0), strategy, ELASTIC, plans[0].layout)
        )
    began = vars(plans[0].layout)
    changed = [
        next(n for n, plan in enumerate(plans) if getattr(plan.layout, name) != began[name])
        for name in ("micro_batch", "recompute", "zero", "offload")
    ]
    assert changed == sorted(changed) and changed[0] < changed[2] < changed[3]


def test_min_gpus_and_max_gpus():
    with pytest.raises(ClusterTooSmall, match=r"3 free GPUs, and elastic\.min_gpus is 4"):
        policy.replan(WORK, virtual(2, 1), MAIN, ElasticConfig(min_gpus=4))
    capped = policy.replan(replace(WORK, most_gpus=6), virtual(4, 4), MAIN, ELASTIC)
    assert capped.layout.gpus == 6 and "elastic.max_gpus is 6" in capped.reason
    with pytest.raises(UserError, match=r"elastic\.max_gpus is 2"):
        policy.replan(replace(WORK, most_gpus=2), virtual(4), replace(MAIN, dp=4), ELASTIC)
    with pytest.raises(UserError, match="is above"):
        load_config(["elastic.min_gpus=4", "elastic.max_gpus=2"])


def test_the_least_that_fits_is_known_for_the_autoscaler():
    strategy = load_config(["strategy.offload=none"]).strategy
    with pytest.raises(ClusterTooSmall) as refused:
        policy.replan(EIGHT_B, real("l4", 1, 2), strategy, ELASTIC)
    assert policy.replan(EIGHT_B, real("l4", refused.value.gpus // 2, 2), strategy, ELASTIC)


@pytest.mark.parametrize(("cause", "gives_up_at"), [("node_died", 3), ("error", 1)])
def test_only_lost_hardware_is_retried_and_not_for_ever(cause, gives_up_at):
    job, failure = (
        Mock(config=Config(elastic=ElasticConfig(max_restarts=2))),
        Failure(cause, "lost"),
    )
    supervisor = Supervisor(job, *(Mock() for _ in range(5)))
    for _ in range(gives_up_at - 1):
        supervisor._not_started(failure)
    with pytest.raises(RunFailed, match="lost"):
        supervisor._not_started(failure)


def test_an_assert_is_a_bug_only_on_a_second_gpu_with_no_step_between():
    history = History()
    assert not history.record_program_error("a", "0") and not history.record_program_error("a", "0")
    history.made_progress(["a"])
    assert not history.record_program_error("a", "1")
    assert history.record_program_error("b", "1")


def test_an_assert_that_recurs_on_the_only_gpu_fails_the_run_and_does_not_wait(monkeypatch):
    monkeypatch.setattr("orchestrator.control.staffing.ask_autoscaler", (asked := []).append)
    monkeypatch.setattr("orchestrator.control.staffing.SETTLE_SECONDS", 0)
    (node,) = virtual(1)
    crew = Mock(review=lambda _: [], count=lambda warm: Counter())
    scout = Mock(stock=Stock([node], 1, {}), heard_from=list, draining=set())
    supervisor = Supervisor(Mock(config=Config()), WORK, crew, scout, Mock(), Stop(None))
    failure = Failure("hardware", "An assert.", frozenset({node.id}), gpu="0", program_trace="at f")
    for _ in range(2):
        supervisor._survive(failure, Mock())
    with pytest.raises(RunFailed, match=r"(?s)An assert.*too few other GPUs.*at f"):
        supervisor.run()
    assert asked == [2], "the autoscaler is asked for a GPU beside the one that is left out"


def test_a_node_that_fails_three_times_with_no_step_between_is_left_out_unless_it_is_the_last():
    (good, bad), history = virtual(2, 2), History()
    assert [history.lost([bad.id], now) for now in (0, 1)] == [[], []]
    history.made_progress([good.id, bad.id])
    assert [history.lost([bad.id], now) for now in (2, 3, 4)] == [[], [], [bad.id]]
    assert (history.usable([good, bad], 5), history.usable([bad], 5)) == ([good], [bad])
    assert history.usable([good, bad], 5 + LEFT_OUT_SECONDS) == [good, bad]


def test_a_silent_node_is_not_used_even_if_it_is_the_last():
    (node,), history = virtual(2), History()
    history.lost([node.id], 0, gone=True)
    assert history.usable([node], 1) == []


def test_a_flapping_node_is_taken_back_ever_more_rarely():
    """It comes for 20 s of every 30, for an hour."""
    history, growths, in_use = History(), 0, False
    for now in range(3600):
        if now % 30 == 20 and in_use:
            history.lost([f"node {now // 30}"], now, gone=True)
            in_use = False
        elif now % 30 < 20 and not in_use and now >= history.grows_from:
            history.grew([f"node {now // 30}"], now)
            growths, in_use = growths + 1, True
    assert growths < 15
    history.lost(["another"], 10_000)
    assert history.grows_from < 10_000


def test_a_silent_node_that_answers_again_is_used_again():
    (node,), history = virtual(2), History()
    for usable in ([node], [node], []):  # but not if it never gets a step done
        history.lost([node.id], 0, gone=True)
        history.came_back(node.id)
        assert history.usable([node], 1) == usable


def test_redone_steps_that_are_kept_count_as_progress():
    history = History()
    for began_from, failures in [(10, 1), (10, 2), (4, 3), (7, 0)]:
        history.failures_in_a_row += 1
        history.began_from(began_from)
        assert history.failures_in_a_row == failures
