"""A Ray cluster on this machine: real raylets, on loopback, gone when the driver is gone."""

import json
import os
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import psutil

from orchestrator.record.result import RunFailed

LONGEST_TEMP_PATH = 28
"""Ray puts Unix sockets under the folder, and their paths may have 107 bytes."""


class EmbeddedCluster:
    """A head without GPUs, to which nodes are added. Use it in a `with` block.

    To connect, a process needs `address`, and `environment` among its variables.
    """

    def __init__(self, *, dashboard: bool = False) -> None:
        short = len(tempfile.gettempdir()) <= LONGEST_TEMP_PATH - len("/ray-12345678")
        folder = Path(tempfile.mkdtemp(prefix="ray-", dir=None if short else "/tmp"))
        (folder / "token").write_text(secrets.token_hex(32))  # only we can enter the folder
        self.environment = {
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": (folder / "token").read_text(),
            "RAY_AUTH_TOKEN_PATH": str(folder / "token"),
            "RAY_TMPDIR": str(folder),
            # Otherwise Ray swaps 127.0.0.1 for the outward address.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            # A head sends one report even with statistics off. It goes to a closed port.
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
        }
        for_nodes = {
            # Ray's spare processes have no runtime environment, so none of ours could take one.
            "RAY_enable_worker_prestart": "0",
            "RAY_prestart_worker_first_driver": "0",
            "GLOO_SOCKET_IFNAME": "lo",
            "NCCL_SOCKET_IFNAME": "lo",
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.getenv("PATH", "")]),
            "PYTHONPATH": os.pathsep.join(
                [str(Path(__file__).parents[2]), *filter(None, sys.path)]
            ),
        }
        inherited = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
        with (folder / "keeper.log").open("w") as log:
            self._keeper = subprocess.Popen(
                [sys.executable, "-P", "-m", "orchestrator.cluster.keeper", folder],
                env=inherited | self.environment | for_nodes,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                start_new_session=True,  # Ctrl-C is for the driver, which saves first
            )
        try:
            self.address, self.dashboard = self._ask("start_head", dashboard)
        except BaseException:
            self.close()
            raise

    def add_node(self, gpus: int, devices: Sequence[str] = ()) -> str:
        """Returns Ray's id for it. Without `devices`, its GPUs are virtual."""
        return self._ask("add_node", gpus, list(devices))

    def kill_node(self, node_id: str) -> None:
        """As a power cut would: its raylet and its workers get SIGKILL."""
        self._ask("kill_node", node_id)

    def freeze_node(self, node_id: str) -> None:
        """As a cut cable would: its processes stay, and answer nothing."""
        self._ask("freeze_node", node_id)

    def thaw_node(self, node_id: str) -> None:
        self._ask("thaw_node", node_id)

    def drain_node(self, node_id: str) -> None:
        """Gives it notice. Ray ends it once nothing runs there."""
        self._ask("drain_node", node_id)

    def processes(self) -> list[psutil.Process]:
        return psutil.Process(self._keeper.pid).children(recursive=True)

    def close(self) -> None:
        with suppress(BrokenPipeError):
            self._keeper.communicate()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _ask(self, *command: Any) -> Any:
        assert self._keeper.stdin and self._keeper.stdout
        print(json.dumps(command), file=self._keeper.stdin, flush=True)
        answer = json.loads(self._keeper.stdout.readline() or '{"error": "its process ended"}')
        if "error" in answer:
            raise RunFailed(f"The embedded Ray cluster failed: {answer['error']}")
        return answer["value"]
