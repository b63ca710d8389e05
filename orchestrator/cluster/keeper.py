"""The process that owns the embedded cluster's raylets.

It takes a JSON command on each line of its input, and answers on a line of its output. The input
closes when the driver ends, even by SIGKILL, and then it ends the cluster and removes its files.
"""

import json
import os
import shutil
import socket
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
from ray.cluster_utils import Cluster

from orchestrator.cluster import ray_internals

NODE = {"node_ip_address": "127.0.0.1", "include_log_monitor": False}
DASHBOARD_PORT = 8265
LEAST_STORE_BYTES = 150 * 2**20


class Keeper:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._cluster = Cluster(shutdown_at_exit=True)
        self._nodes: dict[str, Any] = {}

    def start_head(self, dashboard: bool) -> tuple[str, str | None]:
        """A head asks cloud metadata addresses where it is, unless its home holds this file."""
        home = self._folder / "home"
        home.mkdir()
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        users_home = str(Path.home())
        os.environ["HOME"] = str(home)
        ports = {"dashboard_port": _free_port(), "dashboard_agent_listen_port": 0}
        head = self._cluster.add_node(
            num_cpus=0, include_dashboard=dashboard, no_monitor=True, **ports, **NODE
        )
        os.environ["HOME"] = users_home
        return self._cluster.address, f"http://{head.webui_url}" if head.webui_url else None

    def add_node(self, gpus: int, devices: list[str]) -> str:
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        os.environ.update({"CUDA_VISIBLE_DEVICES": ",".join(devices)} if devices else {})
        sizes = {"num_cpus": max(gpus, 1), "num_gpus": gpus, "object_store_memory": _store_bytes()}
        node = self._cluster.add_node(**sizes, **NODE)
        self._nodes[node.node_id] = node
        return node.node_id

    def kill_node(self, node_id: str) -> None:
        _kill(self._processes_of(node_id))
        del self._nodes[node_id]

    def freeze_node(self, node_id: str) -> None:
        for process in self._processes_of(node_id):
            with suppress(psutil.NoSuchProcess):
                process.suspend()

    def thaw_node(self, node_id: str) -> None:
        for process in self._processes_of(node_id):
            with suppress(psutil.NoSuchProcess):
                process.resume()

    def drain_node(self, node_id: str) -> None:
        ray_internals.drain(self._cluster.address, node_id)

    def _processes_of(self, node_id: str) -> list[psutil.Process]:
        started = (info for infos in self._nodes[node_id].all_processes.values() for info in infos)
        return [process for info in started for process in _with_descendants(info.process.pid)]


def _free_port() -> int:
    """Ray's usual one, if it can be had."""
    with socket.socket() as probe:
        try:
            probe.bind(("127.0.0.1", DASHBOARD_PORT))
        except OSError:
            probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _store_bytes() -> int:
    """Ray's usual share, for snapshots. Only what is stored takes memory."""
    shared = shutil.disk_usage("/dev/shm").free
    return int(max(min(0.3 * psutil.virtual_memory().total, 0.9 * shared), LEAST_STORE_BYTES))


def _with_descendants(pid: int) -> list[psutil.Process]:
    try:
        return [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
    except psutil.NoSuchProcess:
        return []


def _kill(processes: list[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def main(folder: Path) -> None:
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w", buffering=1)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # whatever Ray prints goes to the log
    keeper = Keeper(folder)
    try:
        for line in sys.stdin:
            command, *arguments = json.loads(line)
            try:
                answer = {"value": getattr(keeper, command)(*arguments)}
            except Exception as error:
                answer = {"error": f"{type(error).__name__}: {error}"}
            answers.write(json.dumps(answer) + "\n")
    finally:
        descendants = psutil.Process().children(recursive=True)
        _kill(descendants)
        psutil.wait_procs(descendants, timeout=1)
        shutil.rmtree(folder, ignore_errors=True)
        os._exit(0)  # Ray's exit handlers would wait for what is already gone


if __name__ == "__main__":
    main(Path(sys.argv[1]))
