"""The daemon of a `HostCluster` runs on the head, and starts each node on its own host."""

import os
import sys
from functools import partial
from pathlib import Path

from orchestrator.cluster.embedded_daemon import EmbeddedDaemon, main
from tests.support.namespaces import join


class HostsDaemon(EmbeddedDaemon):
    def __init__(self, head_pid, head_address, *args):
        super().__init__(*args)
        self._head_pid, self._node_options["node_ip_address"] = head_pid, head_address
        # A worker has to find its host's interface, as it does on a real cluster.
        del os.environ["GLOO_SOCKET_IFNAME"], os.environ["NCCL_SOCKET_IFNAME"]

    def add_node_on(self, host_pid, address, gpus):
        """Uses the main thread, because a raylet dies with the thread that started it."""
        self._node_options["node_ip_address"] = address
        join(host_pid)
        try:
            return self.add_node(gpus, [])
        finally:
            join(self._head_pid)


if __name__ == "__main__":
    head_pid, head_address, folder = sys.argv[1:]
    main(Path(folder), partial(HostsDaemon, head_pid, head_address))
