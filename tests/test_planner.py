"""The search, as a pure function: presets, pins, placement and what holds for any cluster."""

from dataclasses import replace
from itertools import combinations, pairwise
from math import inf

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator import UserError, load_config
from orchestrator.config.schema import StrategyConfig
from orchestrator.planner import search
from orchestrator.planner.choose import ClusterTooSmall, NothingFits, choose
from orchestrator.planner.stages import balance
from tests.support.planning import MAIN, TOY, WORK, degrees, llama, real, virtual, work

AUTO = StrategyConfig()
seeded = settings(derandomize=True, deadline=None, max_examples=120)
pin = st.just("auto") | st.integers(1, 4)

works = st.builds(
    work,
    st.builds(
        llama,
        layers=st.integers(1, 40),
        heads=st.sampled_from([(8, 8), (12, 4), (32, 8), (9, 3), (64, 2)]),
        vocabulary=st.sampled_from([259, 32_000, 150_000]),
        tied=st.booleans(),
        experts=st.sampled_from([0, 0, 4, 6]),
    ),
    st.sampled_from([1, 7, 16, 100, 512]),
    st.sampled_from([128, 2048, 16_384]),
)
kinds = st.builds(
    lambda gpu, size, network: real(gpu, 1, size, network_gbps=network)[0],
    st.sampled_from(["t4", "a40", "a100_40", "h100"]),
    st.sampled_from([1, 2, 3, 4, 8]),
    st.sampled_from([None, 10, 400]),
)
clusters = st.lists(kinds, min_size=1, max_size=2).flatmap(
    lambda chosen: st.lists(st.sampled_from(chosen), min_size=1, max_size=6)
)
clusters = clusters.map(lambda nodes: [replace(node, id=str(n)) for n, node in enumerate(nodes)])
pins = st.fixed_dictionaries(
    {},
    optional={
        "dp": st.integers(1, 3),
        "pp": st.integers(1, 3),
        "tp": st.sampled_from([1, 2]),
        "zero": st.integers(0, 3),
        "micro_batch": st.integers(1, 3),
        "recompute": st.sampled_from(["none", "selective", "full"]),
        "pp_schedule": st.sampled_from(["gpipe", "1f1b", "interleaved", "zero_bubble"]),
        "offload": st.sampled_from(["none", "cpu", "disk"]),
    },
)


def assert_well_placed(plan):
    layout = plan.layout
    assert len(plan.nodes) == layout.gpus
    assert all(plan.nodes.count(node) <= node.gpus for node in plan.nodes)
    groups = {(layout.position(rank)[:3], node) for rank, node in enumerate(plan.nodes)}
    assert len(groups) == layout.gpus // layout.tp, "a TP group leaves its node"


def seconds_on(work, nodes):
    try:
        return choose(work, nodes, AUTO).estimate.step_seconds
    except NothingFits:
        return inf


@seeded
@given(works, clusters, pins)
def test_a_plan_is_valid_fits_and_obeys_its_pins(work, nodes, pinned):
    try:
        plan = choose(work, nodes, replace(AUTO, **pinned), runners_up=2)
    except UserError as error:
        assert not isinstance(error, NothingFits) or not error.nearest.estimate.fits
        return
    assert_well_placed(plan)
    for found in (plan.estimate, *plan.runners_up):
        layout, ((heads, _),) = found.layout, work.model.heads
        assert vars(layout).items() >= pinned.items()
        assert found.memory["peak"] <= min(node.gpu_memory for node in found.nodes)
        assert found.step_seconds >= plan.estimate.step_seconds * (1 - 1e-9)
        assert sum(layout.stages) == len(work.model.layers) and min(layout.stages) >= 1
        assert heads % layout.tp == 0 and (work.model.experts or 1) % layout.ep == 0


@seeded
@given(works, clusters)
def test_one_more_node_never_makes_the_plan_slower(work, nodes):
    if len(nodes) > 1:
        assert seconds_on(work, nodes) <= seconds_on(work, nodes[:-1]) * (1 + 1e-9)


@settings(seeded, max_examples=40)
@given(works, clusters)
def test_the_bounds_never_cut_off_the_best(work, nodes):
    found = seconds_on(work, nodes)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(search, "_least_seconds", lambda _, splits: 0.0 * splits.dp)
        patch.setattr(search, "HOPELESS", inf)
        assert found == pytest.approx(seconds_on(work, nodes))


@settings(seeded, max_examples=200)
@given(st.lists(st.integers(0, 8), min_size=1, max_size=5), pin, pin, pin)
def test_pins_are_refused_only_where_they_cannot_be_obeyed(gpus, dp, pp, tp):
    least = [1 if degree == "auto" else degree for degree in (dp, pp, tp)]
    possible = least[2] != 3 and least[0] * least[1] <= sum(count // least[2] for count in gpus)
    strategy = replace(MAIN, dp=dp, pp=pp, tp=tp)
    if not possible:
        with pytest.raises(UserError):
            choose(WORK, virtual(*gpus), strategy)
        return
    plan = choose(WORK, virtual(*gpus), strategy)
    assert all(want in ("auto", got) for want, got in zip((dp, pp, tp), degrees(plan), strict=True))
    assert_well_placed(plan)


def test_nodes_of_unequal_size():
    assert degrees(choose(WORK, virtual(0, 5, 3, 2), MAIN)) == (2, 2, 2)


def test_virtual_gpus_are_all_used_even_where_fewer_would_be_faster():
    assert choose(replace(WORK, global_batch=2), virtual(4, 4), AUTO).layout.gpus == 8
    assert choose(replace(WORK, global_batch=2), real("h100", 2, 4), AUTO).layout.gpus < 8


def test_a_degree_that_cannot_be_had_drops_to_one_and_the_plan_says_so():
    plan = choose(WORK, virtual(1, 1, 1, 1), MAIN)
    assert degrees(plan) == (2, 2, 1)
    assert "TP drops to 1, as the cluster" in plan.reason


def test_nine_heads_are_never_split_in_two():
    nine = replace(WORK, model=replace(TOY, heads=frozenset({(9, 3)})))
    assert choose(nine, virtual(2, 2, 2, 2), MAIN).layout.tp == 1
    with pytest.raises(UserError, match="Choose from: 1, 3, 9"):
        choose(nine, virtual(8), replace(MAIN, tp=2))


def test_what_is_not_exact_is_left_out_and_only_what_is_needed_is_checked():
    asked = set()

    def refusal(feature):
        asked.add(feature)
        return "it changes the loss" if feature == "tp" else None

    plan = choose(replace(WORK, refusal=refusal), virtual(4, 4), MAIN)
    assert plan.layout.tp == 1 and "TP drops to 1, as it would not be exact" in plan.reason
    assert not asked & {"cp", "ep", "full"}


def test_bf16_keeps_off_gpus_that_have_none():
    old, new = real("v100", 1, 8), [replace(real("l4", 1, 1)[0], id="new")]
    assert set(choose(replace(WORK, precision="bf16"), old + new, AUTO).nodes) == set(new)
    with pytest.raises(ClusterTooSmall, match="no bf16"):
        choose(replace(WORK, precision="bf16"), old, AUTO)


@seeded
@given(st.lists(st.integers(1, 50), min_size=1, max_size=9), st.integers(1, 20), st.data())
def test_the_dearest_stage_is_as_cheap_as_it_can_be(layers, vocabulary, data):
    count = data.draw(st.integers(1, len(layers)))
    found = balance(replace(TOY, layers=tuple(layers), width=10, vocabulary=vocabulary), count)
    costs = list(layers)
    costs[0] += vocabulary
    costs[-1] += 10 * vocabulary

    def dearest(cuts):
        return max(sum(costs[a:b]) for a, b in pairwise([0, *cuts, len(costs)]))

    assert (len(found), sum(found)) == (count, len(layers)) and min(found) >= 1
    best = min(map(dearest, combinations(range(1, len(layers)), count - 1)))
    assert dearest([sum(found[:n]) for n in range(1, count)]) == best


def test_ep_divides_the_replicas_and_the_experts():
    moe = work(llama(5, (8, 2), 100, experts=8, head_width=4), 16, 64)
    preset = load_config(["strategy=ep"]).strategy
    layout = choose(moe, virtual(6), preset).layout
    assert (layout.dp, layout.ep) == (6, 2)
    assert choose(moe, virtual(6), replace(preset, ep=4)).layout.dp == 4
    assert "EP drops to 1, as the model" in choose(WORK, virtual(6), preset).reason


def test_hsdp_shards_inside_a_node():
    plan = choose(WORK, virtual(3, 3, 3, 3), load_config(["strategy=hsdp"]).strategy)
    assert (plan.layout.dp, plan.layout.shard) == (12, 3)
