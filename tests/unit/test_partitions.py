"""A run whose links are cut goes on with the largest connected part, on the fake cluster."""

import random
from functools import partial
from itertools import combinations, product

import pytest

from orchestrator.controller import loop
from orchestrator.controller.connected import MAX_EXACT_VERTICES, heaviest_part, symmetric
from orchestrator.controller.decide import decide
from orchestrator.controller.state import ControllerState
from orchestrator.protocol.worker import Failure
from tests.support.fake_cluster import FakeRun
from tests.support.planning import virtual

A, B, C, D = (f"node{number}" for number in range(4))


def graph(nodes, cut_links):
    unreachable = {node: set() for node in nodes}
    for one, other in cut_links:
        unreachable[one].add(other)
    return symmetric(unreachable)


def is_connected(nodes, cuts):
    return not any(cuts[node] & set(nodes) for node in nodes)


@pytest.mark.parametrize("seed", range(40))
def test_the_part_is_as_heavy_as_the_best_of_all_subsets(seed):
    rng = random.Random(seed)
    weights, density = {str(n): rng.randint(1, 8) for n in range(10)}, rng.random()
    cuts = graph(weights, [pair for pair in combinations(weights, 2) if rng.random() < density])
    subsets = (subset for size in range(11) for subset in combinations(weights, size))
    best = max(sum(map(weights.get, nodes)) for nodes in subsets if is_connected(nodes, cuts))
    part = heaviest_part(cuts, weights)
    assert is_connected(part, cuts) and sum(map(weights.get, part)) == best


def test_a_failed_switch_and_single_links_among_500_nodes():
    nodes = [f"{number:03}" for number in range(500)]
    far, near = nodes[:200], nodes[200:]
    links = [*product(far, near), *zip(near[:60:2], near[1:60:2], strict=True)]
    cuts = graph(nodes, [*links, *((near[-1], other) for other in near[100:150])])
    part = heaviest_part(cuts, dict.fromkeys(nodes, 8))
    assert is_connected(part, cuts) and len(part) == 300 - 30 - 1


def test_random_cuts_among_many_nodes_leave_out_no_node_without_a_reason():
    rng, nodes = random.Random(0), [str(number) for number in range(15 * MAX_EXACT_VERTICES)]
    cuts = graph(nodes, [pair for pair in combinations(nodes, 2) if rng.random() < 0.05])
    part = heaviest_part(cuts, dict.fromkeys(nodes, 8))
    assert is_connected(part, cuts) and all(cuts[node] & part for node in set(nodes) - part)


@pytest.fixture
def new_run(tmp_path, monkeypatch):
    """Each decision is made from the state's JSON, as a new driver would make it."""

    def decide_from_json(state, event, now):
        return decide(ControllerState.from_json(state.to_json()), event, now)

    def new_run(nodes, settings=None, steps=20):
        run = FakeRun(tmp_path, nodes, settings, preset="zero1", steps=steps)
        run.cluster.links.has_many_hosts = True
        return run, run.cluster, run.cluster.links

    monkeypatch.setattr(loop, "decide", decide_from_json)
    return new_run


def nodes_of_plans(run):
    return [set(plan) for plan in run.plans]


def test_a_cut_link_leaves_out_its_smaller_end_until_it_is_repaired(new_run):
    run, cluster, links = new_run(virtual(1, 2, 1))
    cluster.before_step(3, partial(links.cut, [A], [B]))
    cluster.before_step(9, links.repair)
    run.run()
    assert nodes_of_plans(run) == [{A, B, C}, {B, C}, {A, B, C}]
    assert run.events("failure", "cause") == ["network"] and links.relays == [({B, C}, {A})]
    assert run.events("partition", "nodes") == run.events("reconnected", "nodes") == [[A]]
    assert run.events("partition", "links") == [[[A, B], [B, A]]]
    assert run.events("partition", "detail") == [
        "The node node0 on host and the node node1 on host cannot reach each other. The run goes "
        "on with the largest connected part, 2 nodes with 3 GPUs. It leaves out the node node0 on "
        "host until the network is repaired."
    ]
    assert cluster.executed == list(range(1, 21)) and not links.has_endpoints


def test_ranks_that_wait_at_a_cut_link_are_stopped_before_the_hang_timeout(new_run):
    run, cluster, links = new_run(virtual(1, 1), {"elastic.hang_timeout_s": 60})
    links.breaks_collectives, links.held, times = False, {B: 1}, []
    cluster.before_step(3, lambda: (links.cut([A], [B]), times.append(run.clock.now())))
    cluster.before_step(4, lambda: times.append(run.clock.now()))
    run.run()
    assert nodes_of_plans(run) == [{A, B}, {B}] and run.events("failure", "cause") == ["network"]
    assert run.events("partition", "nodes") == [[A]] and 15 < times[1] - times[0] < 25


def test_a_link_that_fails_one_probe_ends_no_generation(new_run, monkeypatch):
    run, cluster, links = new_run(virtual(1, 1), {"elastic.hang_timeout_s": 60})
    links.breaks_collectives, poll = False, links.poll

    def poll_and_repair(wait_seconds):
        if result := poll(wait_seconds):
            links.repair()
        return result

    monkeypatch.setattr(links, "poll", poll_and_repair)
    cluster.before_step(3, partial(links.cut, [A], [B]))
    run.run()
    assert len(run.plans) == 1 and len(links.probes) == 3 and not links.has_endpoints


def test_a_failed_switch_keeps_the_side_with_more_gpus_and_not_more_nodes(new_run):
    run, cluster, links = new_run(virtual(1, 1, 1, 4))
    cluster.before_step(3, partial(links.cut, [A, B, C], [D]))
    run.run()
    assert nodes_of_plans(run)[1:] == [{D}] and cluster._snapshot_nodes == {D}


@pytest.mark.parametrize("holder", [A, B])
def test_of_two_equal_parts_the_one_with_the_newest_state_is_kept_for_good(new_run, holder):
    run, cluster, links = new_run(virtual(1, 1, 1))
    links.held = {holder: 100, C: 100}
    cluster.before_step(3, partial(links.blocked.add, (A, B)))
    run.run()
    assert nodes_of_plans(run)[1:] == [{holder, C}] and len(links.probes) > 4
    assert f"{A} on host cannot connect to the node {B} on host, although" in run.display.text


def test_a_dead_worker_or_node_starts_no_probe(new_run):
    run, cluster, links = new_run(virtual(2, 2, 2))
    cluster.before_step(3, partial(cluster.kill_worker, 1))
    cluster.before_step(12, partial(cluster.kill_node, C))
    cluster.before_step(15, partial(cluster.freeze_node, B))
    run.run()
    assert links.probes[0] == {A, B, C} and len(run.plans) >= 4
    assert links.probes[1:] == [] and not links.relays


def test_a_hang_with_intact_links_stays_a_hang(new_run):
    run, cluster, links = new_run(virtual(1, 1))
    cluster.before_step(3, partial(cluster.fail, Failure("hang", "It is stuck.")))
    run.run()
    assert run.events("failure", "detail") == ["It is stuck."] and len(links.probes) == 2
    assert nodes_of_plans(run) == [{A, B}] * 2 and not links.has_endpoints


def test_a_cut_is_found_before_the_first_plan_and_before_a_growth(new_run):
    *nodes, late = virtual(2, 1, 1, 1)
    run, cluster, links = new_run(nodes)
    links.cut([A], [B, D])
    links.cut([C], [D])
    cluster.before_step(6, partial(cluster.add_node, late))
    run.run()
    assert nodes_of_plans(run) == [{A, C}] and not run.events("failure", "cause")
    assert run.events("partition", "nodes") == [[B], [B, D]]


def test_the_run_moves_to_the_other_side_when_its_own_side_dies(new_run):
    run, cluster, links = new_run(virtual(2, 1))
    cluster.before_step(3, partial(links.cut, [A], [B]))
    cluster.before_step(6, partial(cluster.kill_node, A))
    assert run.run().is_complete and nodes_of_plans(run) == [{A, B}, {A}, {B}]


@pytest.mark.parametrize(("max_gpus", "last"), [(None, {B, C}), (3, {A})])
def test_the_run_moves_to_a_part_that_has_become_larger_if_it_may_grow(new_run, max_gpus, last):
    run, cluster, links = new_run(virtual(3, 2, 2), {"elastic.max_gpus": max_gpus})
    cluster.nodes[A], whole = virtual(1)[0], cluster.nodes[A]  # Another job has two of its GPUs.

    def fail_switch():
        cluster.add_node(whole)
        links.cut([A, B], [C])
        links.cut([A], [B])

    cluster.before_step(3, fail_switch)
    cluster.before_step(12, partial(links.blocked.difference_update, [(B, C), (C, B)]))
    run.run()
    assert nodes_of_plans(run)[-1] == last and run.events("failure", "cause") == ["network"]
    assert cluster.executed == list(range(1, 21))


def test_a_part_below_min_gpus_saves_and_waits_for_the_repair(new_run):
    run, cluster, links = new_run(virtual(1, 1), {"elastic.min_gpus": 2})
    cluster.before_step(4, partial(links.cut, [A], [B]))
    cluster.after_seconds(60, links.repair)
    run.run()
    assert nodes_of_plans(run) == [{A, B}] * 2 and run.saved_steps == [3, 20]
    assert run.display.text.count("cannot reach each other.") == 1


def test_a_run_that_starts_in_a_cut_network_says_so_once_while_it_waits(new_run):
    run, cluster, links = new_run(virtual(1, 1), {"elastic.min_gpus": 2})
    links.cut([A], [B])
    cluster.after_seconds(60, links.repair)
    run.run()
    assert nodes_of_plans(run) == [{A, B}] and len(links.probes) > 10
    assert run.display.text.count("cannot reach each other.") == 1


def test_the_run_backs_off_from_a_link_that_fails_each_time_it_is_used(new_run):
    run, cluster, links = new_run(virtual(2, 1), steps=120)

    def flap():
        links.cut([A], [B]) if len(cluster.ranks) == 3 else links.repair()

    for step in range(3, 121, 6):
        cluster.before_step(step, flap)
    run.run()
    steps = run.events("failure", "step")
    assert 3 <= len(steps) <= 6 and steps[-1] - steps[-2] > 2 * (steps[1] - steps[0])
