"""A whole run whose nodes are separate hosts, while the network between them fails."""

import pytest

from orchestrator.common.storage import as_path
from tests.support.drivers import Undisturbed, curve, events, is_alive, wait_until
from tests.support.fork_server import descendants
from tests.support.hosts import HostCluster, new_url
from tests.support.network import what_is_missing

pytestmark = pytest.mark.skipif(bool(what_is_missing()), reason=what_is_missing())


@pytest.fixture
def cluster():
    with HostCluster() as cluster:
        yield cluster
        processes = descendants(cluster.processes()[0].ppid())
    wait_until(lambda: not any(map(is_alive, processes)), "the cluster to end")


def hosts_in(plan):
    return {worker["host"] for worker in plan["workers"]}


def test_a_run_goes_through_cuts_loss_and_delay_and_grows_back(cluster, tmp_path, llama):
    undisturbed = Undisturbed.endless(tmp_path / "undisturbed", llama, lr=2e-5)
    network, url = cluster.network, new_url()
    a, b, c = (cluster.add_host() for _ in range(3))
    node_a, _ = cluster.add_node(1, a), cluster.add_node(1, b)
    assert a.run(f"test -e {tmp_path} || echo hidden") == "hidden\n"
    settings = "strategy=zero1", "elastic.hang_timeout_s=12", "checkpoint.every_steps=20"

    def last_partition():
        """Returns the names of the hosts that are left out, and of the ends of each cut link."""
        event, name = events(run.folder, "partition")[-1], lambda node: cluster.hosts[node].name
        return set(map(name, event["nodes"])), {tuple(map(name, ends)) for ends in event["links"]}

    def grows_back():
        network.repair()
        run.trains_on(3)

    def causes():
        return [event["cause"] for event in events(run.folder, "failure")]

    network.cut(a, b)
    with cluster.driver_on_s3(tmp_path / "disk", url, *undisturbed.overrides, *settings) as run:
        run.event("partition")
        assert len(run.event("plan")["workers"]) == 1
        network.repair()
        run.trains_on(2)

        # A node joins behind a firewall. The run finds that out before it pauses.
        network.refuse_connections(c, a)
        cluster.add_node(1, c)
        assert "although the other direction works" in run.event("partition", 2)["detail"]
        assert last_partition() == ({c.name}, {(c.name, a.name)})
        assert len(events(run.folder, "plan")) == 2
        grows_back()
        assert causes() == []

        network.cut(a, b)
        kept = hosts_in(run.trains_on(2))
        left_out, links = last_partition()
        assert links == {(a.name, b.name), (b.name, a.name)}
        assert c.name in kept and left_out == {a.name, b.name} - kept
        grows_back()

        network.cut_one_way(c, b)
        assert a.name in hosts_in(run.trains_on(2))
        assert last_partition()[1] == {(b.name, c.name), (c.name, b.name)}  # TCP needs both ways.
        grows_back()

        # Here a collective raises an error, where it waited at the earlier cuts.
        # Only the two nodes that are left out have one rank's shards, so the driver relays them.
        for pair in ((a, b), (b, c), (c, a)):
            network.reset_connections(*pair)
        run.trains_on(1)
        assert len(last_partition()[0]) == 2
        grows_back()
        assert set(causes()) == {"network"}

        partitions = len(events(run.folder, "partition"))
        network.delay(b, milliseconds=5, jitter=2)
        network.lose_packets(c, percent=2)
        run.step(len(curve(run.folder)) + 4)
        run.until(lambda: network.dropped_packets(c) > 10, "packets are lost")
        cluster.kill_node(node_a)
        assert hosts_in(run.trains_on(2)) == {b.name, c.name}
        assert len(events(run.folder, "partition")) == partitions and "node_died" in causes()
        run.stop_after_more_steps(1)

    assert {event["source"] for event in events(run.folder, "restore")} == {"memory"}
    assert len(events(run.folder, "reconnected")) >= 5
    assert curve(as_path(url)) == curve(run.folder)
    undisturbed.assert_same(run.folder)
    assert network.ways_out() == []
    assert [host.unroutable_packets() for host in network.hosts] == [0] * 4
