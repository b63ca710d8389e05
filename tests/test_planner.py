"""The planner and the policy, as pure functions."""

from dataclasses import replace
from itertools import combinations, pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator import UserError, load_config
from orchestrator.config.schema import ElasticConfig, StrategyConfig
from orchestrator.control import policy
from orchestrator.planner.choose import ClusterTooSmall, choose
from orchestrator.planner.shape import ModelShape, Node, Workload
from orchestrator.planner.stages import balance

MODEL = ModelShape(
    parameters=6_000, layers=(1_000,) * 5, width=10, vocabulary=100, heads=frozenset({(8, 2)})
)
WORK = Workload(MODEL, global_batch=16, seq_len=64)
MAIN = load_config(["strategy=dp_pp_tp_zero1"]).strategy


def nodes(*gpus, **fields):
    return [Node(f"node{number}", "host", count, **fields) for number, count in enumerate(gpus)]


def degrees(plan):
    return plan.layout.dp, plan.layout.pp, plan.layout.tp


pin = st.just("auto") | st.integers(1, 4)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.lists(st.integers(0, 8), min_size=1, max_size=5), pin, pin, pin)
def test_pins_are_obeyed_or_refused_and_tp_stays_in_a_node(gpus, dp, pp, tp):
    pins = [1 if degree == "auto" else degree for degree in (dp, pp, tp)]
    possible = pins[2] != 3 and pins[0] * pins[1] <= sum(count // pins[2] for count in gpus)
    strategy = replace(MAIN, dp=dp, pp=pp, tp=tp)
    if not possible:
        with pytest.raises(UserError):
            choose(WORK, nodes(*gpus), strategy)
        return
    plan = choose(WORK, nodes(*gpus), strategy)
    assert all(
        asked in ("auto", got) for asked, got in zip((dp, pp, tp), degrees(plan), strict=True)
    )
    assert len(plan.nodes) == plan.layout.gpus
    assert all(plan.nodes.count(node) <= node.gpus for node in plan.nodes)
    groups = {(plan.layout.position(rank)[:3], node) for rank, node in enumerate(plan.nodes)}
    assert len(groups) == plan.layout.gpus // plan.layout.tp


def test_nodes_of_unequal_size():
    assert degrees(choose(WORK, nodes(0, 5, 3, 2), MAIN)) == (2, 2, 2)


def test_a_degree_that_cannot_be_had_drops_to_one_and_the_plan_says_so():
    plan = choose(WORK, nodes(1, 1, 1, 1), MAIN)
    assert degrees(plan) == (2, 2, 1)
    assert "TP drops to 1, as the cluster" in plan.reason


def test_nine_heads_are_never_split_in_two():
    work = replace(WORK, model=replace(MODEL, heads=frozenset({(9, 3)})))
    assert choose(work, nodes(2, 2, 2, 2), MAIN).layout.tp == 1
    with pytest.raises(UserError, match="Choose from: 1, 3, 9"):
        choose(work, nodes(8), replace(MAIN, tp=2))


def test_auto_splits_only_as_memory_asks():
    def on(memory):
        layout = choose(WORK, nodes(4, virtual=False, gpu_memory=memory), StrategyConfig()).layout
        return layout.dp, layout.zero

    assert (on(200_000), on(110_000)) == ((4, 0), (4, 1))


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 50), min_size=1, max_size=9), st.integers(1, 20), st.data())
def test_the_dearest_stage_is_as_cheap_as_it_can_be(layers, vocabulary, data):
    count = data.draw(st.integers(1, len(layers)))
    found = balance(replace(MODEL, layers=tuple(layers), vocabulary=vocabulary), count)
    costs = list(layers)
    costs[0] += vocabulary
    costs[-1] += 10 * vocabulary

    def dearest(cuts):
        return max(sum(costs[a:b]) for a, b in pairwise([0, *cuts, len(costs)]))

    assert (len(found), sum(found)) == (count, len(layers)) and min(found) >= 1
    best = min(map(dearest, combinations(range(1, len(layers)), count - 1)))
    assert dearest([sum(found[:n]) for n in range(1, count)]) == best


def test_in_mid_run_pins_are_preferences_unless_they_are_kept():
    pinned = replace(MAIN, dp=2, pp=2, tp=2)
    before = policy.replan(WORK, nodes(4, 4), pinned, ElasticConfig(), None).layout
    after = policy.replan(WORK, nodes(4), pinned, ElasticConfig(), before)
    assert degrees(after) == (1, 2, 2)
    assert "dp from 2 to 1" in after.reason
    for elastic, previous in [(ElasticConfig(keep_pins=True), before), (ElasticConfig(), None)]:
        with pytest.raises(ClusterTooSmall):
            policy.replan(WORK, nodes(4), pinned, elastic, previous)


def test_only_deaths_are_retried_and_not_for_ever():
    elastic = ElasticConfig(max_restarts=2)
    assert [policy.should_restart("node_died", n, elastic) for n in (1, 2, 3)] == [
        True,
        True,
        False,
    ]
    assert not policy.should_restart("error", 1, elastic)


def test_auto_goes_up_the_zero_stages_and_offloads_last():
    work = replace(WORK, model=replace(MODEL, layers=(100,) * 60))
    found = [
        choose(work, nodes(4, virtual=False, gpu_memory=memory), load_config([pin]).strategy).layout
        for memory, pin in [
            (80_000, "strategy=auto"),
            (50_000, "strategy=auto"),
            (9_000, "strategy=zero3"),
        ]
    ]
    assert [(one.zero, one.offload) for one in found] == [(2, "none"), (3, "none"), (3, "cpu")]


def test_ep_divides_the_replicas_and_the_experts():
    work = replace(WORK, model=replace(MODEL, experts=8))
    preset = load_config(["strategy=ep"]).strategy
    layout = choose(work, nodes(6), preset).layout
    assert (layout.dp, layout.ep) == (6, 2)
    assert choose(work, nodes(6), replace(preset, ep=4)).layout.dp == 4
    assert "EP drops to 1, as the model" in choose(WORK, nodes(6), preset).reason


def test_hsdp_shards_inside_a_node():
    plan = choose(WORK, nodes(3, 3, 3, 3), load_config(["strategy=hsdp"]).strategy)
    assert (plan.layout.dp, plan.layout.shard) == (12, 3)
