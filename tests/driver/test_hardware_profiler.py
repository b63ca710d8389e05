"""These tests cover how the links are measured for the planner."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from orchestrator.cluster.nodes import profiler
from orchestrator.engine import probe
from orchestrator.planner.hardware import Node
from strategies.grid import Group
from tests.support.ranks import on_ranks
from tests.support.runs import layout

SCALE = 1024
"""The simulated link is given messages that are this many times smaller than a GPU's."""


def _on_a_simulated_link(grid, bytes_per_second):
    """The clock advances by a latency and by each message's size, and rank 1 is the slower one."""
    now, sizes, all_reduce = 0.0, [], Group.all_reduce

    def timed(group, message):
        nonlocal now
        sizes.append(message.nbytes * SCALE)
        now += (50e-6 + sizes[-1] / bytes_per_second) * (1 if grid.rank else 0.5)
        return all_reduce(group, message)

    Group.all_reduce, probe.time = timed, SimpleNamespace(perf_counter=lambda: now)
    probe.MESSAGE_BYTES["cpu"] = tuple(size // SCALE for size in probe.MESSAGE_BYTES["cuda"])
    return probe.measure_link(grid, "replicate") * SCALE, max(sizes)


@pytest.mark.parametrize(("bytes_per_second", "largest"), [(400e9, 2**30), (0.125e9, 2**24)])
def test_the_message_grows_until_latency_does_not_count(bytes_per_second, largest):
    for speed, size in on_ranks(layout(dp=2), _on_a_simulated_link, bytes_per_second, cpu=True):
        assert speed == pytest.approx(bytes_per_second, rel=0.03) and size == largest


def test_the_network_is_measured_although_the_first_node_came_alone(monkeypatch):
    probes = []

    def measure(pool, nodes):
        probes.append((pool, [node.id for node in nodes]))
        return {"tensor": 1e12} | ({"network": 1e9} if len(nodes) > 1 else {})

    monkeypatch.setattr(profiler, "_measure", measure)
    first, second, third = (Node(name, name, 1) for name in "abc")
    busy = replace(first, gpus=0)

    def after_the_second_node_came():
        found = profiler.HardwareProfiler()
        assert found.profile([first])[0].measured == ("tensor",)
        assert found.profile([busy, second])[1].measured == ("tensor",)
        return found

    nodes = after_the_second_node_came().profile([busy, second, third])
    assert all("network" in node.measured for node in nodes)
    assert [ids for _, ids in probes] == [["a"], ["b", "c"]]

    # A run that takes each node as it arrives never leaves two free, so its workers measure.
    found, pool = after_the_second_node_came(), object()
    assert not found.measure_network(pool, [first])
    assert found.measure_network(pool, [first, second])
    assert all("network" in node.measured for node in found.profile([busy, second]))
    assert not found.measure_network(pool, [first, second])
    assert probes[3:] == [(pool, ["a", "b"])]
