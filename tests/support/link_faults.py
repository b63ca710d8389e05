"""Injects network faults into a chaos run on separate hosts. Each is repaired after a while."""

from tests.support.faults import FaultInjector
from tests.support.network import Network


def _disturb(target: FaultInjector, hosts: int, fault, *args) -> bool:
    if len(target.nodes) < 2:
        return False
    chosen = [target.cluster.hosts[node] for node in target.rng.sample(list(target.nodes), hosts)]
    fault(target.cluster.network, *chosen, *args)
    target.later(3, 10, target.cluster.network.repair)
    return True


def cut_a_link(target: FaultInjector) -> bool:
    return _disturb(target, 2, Network.cut)


def cut_one_direction(target: FaultInjector) -> bool:
    return _disturb(target, 2, Network.cut_one_way)


def reset_a_link(target: FaultInjector) -> bool:
    return _disturb(target, 2, Network.reset_connections)


def lose_packets(target: FaultInjector) -> bool:
    return _disturb(target, 1, Network.lose_packets, target.rng.randint(1, 5))


def delay_packets(target: FaultInjector) -> bool:
    return not target.cluster.network.has_delay and _disturb(target, 1, Network.delay, 5, 2)
