"""The network of the fake cluster. A generation hangs if a link between two of its nodes is cut."""

from itertools import product

from orchestrator.protocol.worker import Failure

PROBE_SECONDS = 1.0


class FakeLinks:
    """This class stands in for `LinkProber`, and for the relay of the state through the driver."""

    def __init__(self, cluster, clock):
        self._cluster, self._clock = cluster, clock
        self.blocked, self.held = set(), {}
        self.probes, self.relays, self.has_endpoints = [], [], False
        self.breaks_collectives = True  # Otherwise the ranks wait, and no time limit ends that.
        self.has_many_hosts = False  # On one host, a probe takes no time.

    # The test calls these methods.

    def cut(self, ones, others):
        self.blocked |= {*product(ones, others), *product(others, ones)}

    def repair(self):
        self.blocked.clear()

    # The fake cluster calls this method.

    def hang_if_cut(self):
        nodes = {worker.node for worker in self._cluster.ranks}
        is_cut = any(nodes.issuperset(pair) for pair in self.blocked)
        if is_cut and self.breaks_collectives:
            self._cluster.fail(Failure("hang", "A rank lost contact.", in_collective=True))
        return is_cut

    # The controller calls these methods.

    def start(self, nodes):
        self.probes.append(set(nodes))
        self._done_at = self._clock.now() + (PROBE_SECONDS if self.has_many_hosts else 0)
        self.has_endpoints = True

    def poll(self, wait_seconds=0):
        if self._clock.now() < self._done_at:
            self._clock.sleep(wait_seconds)
            return None
        nodes = self.probes[-1] & self._cluster.nodes.keys() - self._cluster.silent
        return {a: frozenset(b for b in nodes if (a, b) in self.blocked) for a in nodes}

    def release(self):
        self.has_endpoints = False
