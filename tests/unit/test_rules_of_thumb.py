"""The known rules of thumb must follow from the cost model, as none is coded in the planner."""

import re
from dataclasses import replace

import pytest

from orchestrator.planner.choose import NothingFits, choose
from tests.support.planning import degrees, llama, preset, real, work

SMALL = work(llama(16, (16, 8), tied=True), 128, 2048)
EIGHT_B = work(llama(32, (32, 8)), 128, 2048)
SEVENTY_B = work(llama(80, (64, 8)), 512, 4096)
WIDE = work(llama(2, (96, 8), 32_000), 16, 512)
"""Each layer of this model has 1.9 billion parameters."""


def plan(work, nodes, name="auto", *, advise=False, **fixed):
    return choose(work, nodes, preset(name, **fixed), advise=advise)


def seconds(work, nodes, name):
    return plan(work, nodes, name).estimate.step_seconds


@pytest.mark.parametrize("nodes", [real("a100_80"), real("h100", 2), real("l40s", 1, 4)])
def test_a_model_that_fits_one_gpu_is_only_replicated(nodes):
    found = plan(SMALL, nodes)
    assert degrees(found) == (sum(node.gpus for node in nodes), 1, 1)
    assert found.layout.offload == "none"
    assert found.reason.startswith("The model fits one GPU")


def test_with_nvlink_pp_zero_and_tp_are_about_equally_fast():
    nodes = real("a100_80")
    times = [seconds(EIGHT_B, nodes, name) for name in ("pp", "zero3", "tp")]
    assert max(times) < 1.3 * min(times)
    assert re.search("does not fit one GPU.*one node, with NVLink", plan(EIGHT_B, nodes).reason)


def test_without_nvlink_pp_beats_tp_and_zero_3():
    nodes = real("a100_80", nvlink=False)
    pp, zero, tp = (seconds(EIGHT_B, nodes, name) for name in ("pp", "zero3", "tp"))
    assert pp < min(zero, tp)
    found = plan(EIGHT_B, nodes)
    assert found.layout.pp > 1 and found.layout.tp == 1 and found.layout.zero < 3
    assert "one node, without NVLink" in found.reason


def test_a_layer_that_does_not_fit_one_gpu_takes_tp_or_offload_and_never_pp_alone():
    node = real("v100", 1, 4)
    split = plan(WIDE, node)
    assert split.layout.tp > 1 and split.layout.offload == "none"
    assert split.reason.startswith("The largest layer does not fit one GPU")
    alone = plan(WIDE, real("v100", 1, 1))
    assert alone.layout.offload == "cpu"
    assert alone.reason.startswith("The largest layer does not fit one GPU")
    with pytest.raises(NothingFits, match=r"largest layer does not fit.*PP alone cannot"):
        plan(WIDE, node, "pp", advise=True)


def test_several_nodes_on_a_fast_network_take_zero_or_all_three():
    nodes = real("a100_80", 16)
    found = plan(SEVENTY_B, nodes)
    assert min(degrees(found)) > 1 and "several nodes on a fast network" in found.reason
    assert seconds(SEVENTY_B, nodes, "zero3") < 1.35 * found.estimate.step_seconds


def test_a_slow_network_with_little_memory_takes_dp_pp_tp_and_zero_1():
    nodes = real("a100_40", 32, network_gbps=50)
    found = plan(SEVENTY_B, nodes)
    assert min(degrees(found)) > 1 and found.layout.zero == 1
    assert "several nodes on a slow network" in found.reason
    assert seconds(SEVENTY_B, nodes, "zero3") > 3 * found.estimate.step_seconds


def test_tp_never_exceeds_the_gpus_of_a_node():
    assert plan(SEVENTY_B, real("h100", 16, 2)).layout.tp <= 2
    assert plan(EIGHT_B, real("h100", 4, 4), "tp").layout.tp == 4


def test_offload_comes_when_nothing_else_fits_and_disk_when_the_host_is_full_too():
    def offload(size, **more):
        return plan(EIGHT_B, real("a100_40", 1, size, **more))

    assert offload(8).layout.offload == "none"
    on_host = offload(2)
    assert on_host.layout.offload == "cpu" and "Nothing else fits" in on_host.reason
    assert offload(2, host_memory_gib=64).layout.offload == "disk"
    with pytest.raises(NothingFits):
        plan(EIGHT_B, real("a100_40", 1, 2), offload="none")


def test_the_heaviest_traffic_gets_the_fastest_links():
    """With a small batch, gradients cause the most traffic. With a huge one, activations do."""
    nodes = real("a100_80", 2, 2, network_gbps=10)
    for rows, stages_on_a_node in ((8, 1), (8192, 2)):
        found = plan(replace(SMALL, global_batch=rows), nodes, dp=2, pp=2, tp=1)
        ranks = found.ranks_by_node()[nodes[0]]
        assert len({found.layout.position(rank).pp for rank in ranks}) == stages_on_a_node


def test_gpus_stay_idle_where_that_is_faster_and_the_plan_says_so():
    far_apart = plan(replace(SMALL, global_batch=8), real("h100", 2, network_gbps=1))
    assert len(set(far_apart.nodes)) == 1 and "leaves the rest idle" in far_apart.reason
    weak = [replace(node, id="weak") for node in real("t4", 1, 2)]
    mixed = plan(SMALL, real("h100") + weak)
    assert {node.gpu for node in mixed.nodes} == {"h100"} and "weaker nodes" in mixed.reason
    alike = [replace(node, id="other") for node in real("a100_40")]
    assert plan(SMALL, real("a100_80") + alike).layout.gpus == 16


def test_when_nothing_fits_each_remedy_is_one_that_works():
    long = replace(EIGHT_B, seq_len=131_072)
    with pytest.raises(NothingFits, match="closest layout") as refused:
        plan(long, real("l4", 1, 2), advise=True)
    nodes = int(re.search(r"(\d+) nodes of 2", str(refused.value))[1])
    length = int(re.search(r"data.seq_len=(\d+)", str(refused.value))[1])
    plan(long, real("l4", nodes, 2))
    plan(replace(long, seq_len=length), real("l4", 1, 2))
    for too_much in [(long, nodes - 1), (replace(long, seq_len=2 * length), 1)]:
        with pytest.raises(NothingFits):
            plan(too_much[0], real("l4", too_much[1], 2))
