"""Link endpoints on real sockets, and the closed network of hosts that the tests run them on."""

import asyncio
import socket
import time
from contextlib import ExitStack, closing
from threading import Thread

import pytest

from orchestrator.common import link_endpoint
from orchestrator.common.link_endpoint import LinkEndpoint
from tests.support.network import Network, what_is_missing

needs_hosts = pytest.mark.skipif(bool(what_is_missing()), reason=what_is_missing())


def test_an_endpoint_probes_300_peers_and_counts_only_those_with_its_secret(monkeypatch):
    monkeypatch.setattr(link_endpoint, "ATTEMPT_SECONDS", (60,))  # All peers share one thread here.

    async def probe():
        peers = {str(n): LinkEndpoint(b"ours") for n in range(300)}
        peers["stranger"] = LinkEndpoint(b"another run's")
        addresses = {name: await peer.listen("127.0.0.1") for name, peer in peers.items()}
        with ExitStack() as stack:
            for peer in peers.values():
                stack.callback(peer.close)
            return await peers["0"].unreachable(addresses)

    assert asyncio.run(probe()) == {"stranger"}


def test_an_endpoint_with_more_peers_gives_each_attempt_more_time(monkeypatch):
    monkeypatch.setattr(link_endpoint, "ATTEMPT_SECONDS", (1e-9,))  # This alone is too short.
    monkeypatch.setattr(link_endpoint, "PEERS_PER_TIMEOUT", 1e-10)

    async def probe():
        address = await (endpoint := LinkEndpoint(b"ours")).listen("127.0.0.1")
        with closing(endpoint):
            return await endpoint.unreachable(dict.fromkeys("abcdef", address))

    assert asyncio.run(probe()) == set()


@pytest.fixture
def network():
    with Network() as network:
        yield network


@needs_hosts
def test_the_network_has_no_way_out_and_the_check_would_find_one(network, tmp_path):
    (shared := tmp_path / "shared").mkdir()
    (tmp_path / "private").touch()
    host = network.add_host(sees=[shared])
    assert network.ways_out() == []
    assert host.run(f"ls {tmp_path}; ls /dev/shm; uname -n").split() == ["shared", host.name]

    # Both lead nowhere, and nothing is sent.
    host.run(f"ip route add default via {network.switch.address}")
    network.switch.run("ip link add uplink type veth peer name loose")
    route, *links = (what for _, what in network.ways_out())
    assert route["dst"] == "default" and sorted(links) == ["loose", "uplink"]


@needs_hosts
def test_a_probe_tells_faults_that_stop_a_run_from_those_that_slow_it(network):
    hosts = {name: network.add_host() for name in ("good", "slow", "cut", "walled", "small")}
    good, slow = hosts["good"], hosts["slow"]
    network.delay(slow, milliseconds=20, jitter=2)
    network.lose_packets(slow, percent=1)
    network.cut_one_way(hosts["cut"], good)
    network.refuse_connections(hosts["walled"], good)
    network.drop_large_packets(hosts["small"])

    with ExitStack() as stack:
        loops, endpoints = {}, {name: LinkEndpoint(b"secret") for name in hosts}
        for name, host in hosts.items():
            loop = loops[name] = stack.enter_context(asyncio.Runner()).get_loop()
            host.call((thread := Thread(target=loop.run_forever)).start)
            stack.callback(thread.join)
            stack.callback(loop.call_soon_threadsafe, loop.stop)

        def on_all(work):
            calls = {n: asyncio.run_coroutine_threadsafe(work(n), loops[n]) for n in hosts}
            return {name: call.result() for name, call in calls.items()}

        addresses = on_all(lambda name: endpoints[name].listen(hosts[name].address))
        for name, loop in loops.items():
            stack.callback(loop.call_soon_threadsafe, endpoints[name].close)
        assert on_all(lambda name: endpoints[name].unreachable(addresses)) == {
            "good": {"cut", "small"},
            "slow": {"small"},
            "cut": {"good", "small"},
            "walled": {"good", "small"},
            "small": {"good", "slow", "cut", "walled"},
        }
        started = time.monotonic()
        good.call(socket.create_connection, addresses["slow"]).close()
        assert time.monotonic() - started > 2 * 0.018
        network.repair()
        network.reset_connections(good, slow)
        with pytest.raises(ConnectionRefusedError):
            good.call(socket.create_connection, addresses["slow"])
        network.unplug(good)
        with pytest.raises(TimeoutError):
            good.call(socket.create_connection, addresses["cut"], 0.2)
        network.repair()
        assert not any(on_all(lambda name: endpoints[name].unreachable(addresses)).values())
