"""The planner's probe of the links."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from orchestrator import load_config
from orchestrator.cluster.crew import Crew
from orchestrator.cluster.inventory import Inventory
from orchestrator.cluster.survey import Survey
from orchestrator.engine import probe
from strategies.grid import Group
from tests.support.drivers import attached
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


def test_the_network_is_measured_although_the_first_node_came_alone(cluster):
    cluster.add_node(1)
    cluster.add_node(1)
    with attached(cluster), Crew() as crew:
        first, second = Inventory(load_config(["cluster.device=cpu"]), (), list).take().nodes
        assert crew.staff([first, second]) is None
        survey = Survey(crew)
        (alone,) = survey.measured([first])
        assert "tensor" in alone.measured and "network" not in alone.measured
        # The run holds the first node when the second arrives, so no two nodes are ever free.
        busy = [replace(first, gpus=0), second]
        assert "network" not in survey.measured(busy)[1].measured
        assert not survey.measure_network(crew, [first])
        assert survey.measure_network(crew, [first, second])
        assert all("network" in node.measured for node in survey.measured(busy))
        assert not survey.measure_network(crew, [first, second])
