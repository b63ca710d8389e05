"""An embedded cluster whose head and nodes are separate hosts of a closed `Network`.

Each node has its own address, name, /tmp and /dev/shm, so it sees none of a test's files. The
driver runs on the head, and keeps the run in an S3 server on the switch.
"""

import os
import sys
import uuid
from contextlib import ExitStack
from pathlib import Path

from orchestrator.cluster.embedded import PROJECT_ROOT, EmbeddedCluster
from orchestrator.cluster.ray_internals import with_variables
from orchestrator.common.storage import scratch_dir
from tests.support.drivers import driver
from tests.support.network import Network
from tests.support.s3 import S3Server, serving_s3

ON_A_HOST = """
import runpy
from tests.support.namespaces import join

join({pid})
runpy.run_module("orchestrator", run_name="__main__")
"""


class HostCluster(EmbeddedCluster):
    """This is an `EmbeddedCluster` with all its methods. `network` injects faults between `hosts`.

    Every node sees the folders in `shared`, as it would see a network file system.
    """

    def __init__(self, shared=()):
        fork_server = os.environ.get("FORK_SERVER")
        self._visible = [PROJECT_ROOT, sys.prefix, sys.base_prefix, *shared]
        self._visible += [Path(fork_server).parent] if fork_server else []
        self.hosts = {}
        """This maps a node's id to its host."""
        with ExitStack() as self._stack:
            self.network = self._stack.enter_context(Network())
            self.head = self.network.add_host()
            assert not self.network.ways_out()
            variables = self._serve_s3()
            with with_variables(variables):
                super().__init__()
            self.environment |= variables
            self._stack = self._stack.pop_all()

    def _serve_s3(self):
        """Serves the same buckets to this process and to the hosts. Returns their variables."""
        self._stack.enter_context(serving_s3())
        server = S3Server(self.network.switch.address)
        self.network.switch.call(server.start)
        self._stack.callback(server.stop)
        keys = {name: os.environ[name] for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")}
        endpoint = f"http://{server.address}:{server.port}"
        return keys | {"AWS_ENDPOINT_URL": endpoint, "AWS_EC2_METADATA_DISABLED": "true"}

    def _daemon_command(self):
        program = [sys.executable, "-P", "-m", "tests.support.hosts_daemon"]
        return [*self.head.prefix, *program, str(self.head.pid), self.head.address]

    def add_host(self):
        """Returns a host without Ray, whose links a test can cut before it becomes a node."""
        return self.network.add_host(sees=self._visible)

    def add_node(self, gpus, host=None):
        host = host or self.add_host()
        node = self._ask("add_node_on", host.pid, host.address, gpus)
        self.hosts[node] = host
        return node

    def driver(self, folder, *overrides, env=None, **options):
        """Starts a command on the head, as `drivers.driver` does on this machine."""
        env = self.environment | {"RAY_ADDRESS": self.address} | (env or {})
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [PROJECT_ROOT, os.getenv("PYTHONPATH")]))
        program = ON_A_HOST.format(pid=self.head.pid)
        return driver(folder, *overrides, env=env, program=program, **options)

    def driver_on_s3(self, disk, url, *overrides, **options):
        """Starts a run in `url`. The `Driver` follows the copy that the command keeps in `disk`."""
        local = disk / scratch_dir(url).parent.name / scratch_dir(url).name
        local.parent.mkdir(parents=True, exist_ok=True)
        env = {"TMPDIR": str(disk)}
        return self.driver(local, *overrides, f"run.dir={url}", env=env, **options)

    def close(self):
        try:
            super().close()
        finally:
            self._stack.close()


def new_url():
    return f"s3://bucket/runs/{uuid.uuid4().hex[:8]}"
