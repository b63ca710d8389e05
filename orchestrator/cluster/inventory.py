"""Which nodes have GPUs for this run, right now."""

import socket
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from math import inf
from pathlib import Path
from typing import Any, NamedTuple

import ray
from ray.autoscaler.sdk import request_resources

from orchestrator.cluster import ray_internals
from orchestrator.cluster.actors import on_node
from orchestrator.cluster.connect import VIRTUAL_GPUS_PER_NODE, with_devices
from orchestrator.cluster.parcels import Parcel, deliver
from orchestrator.cluster.ray_internals import Gpu
from orchestrator.config.places import reaching
from orchestrator.config.schema import Config
from orchestrator.planner.hardware import Node, as_told
from strategies import UserError

PROBE_SECONDS = 30


class Findings(NamedTuple):
    gpus: list[Gpu]
    unseen: list[Path]
    wanted: list[Parcel]


def _sees(path: Path) -> bool:
    with reaching(path.parent):
        return path.exists()


@ray.remote(max_retries=0)
def _probe(paths: Sequence[Path], parcels: Sequence[Parcel], virtual: bool) -> Findings:
    gpus = [] if virtual else ray_internals.local_gpus()
    return Findings(gpus, [p for p in paths if not _sees(p)], [p for p in parcels if not p.here()])


def living_nodes() -> dict[str, dict[str, Any]]:
    """Ray lists a killed node as alive for a while, but its raylet's port is closed at once."""

    def refuses(node: dict[str, Any]) -> bool:
        with socket.socket() as line:
            line.settimeout(0.5)
            try:
                line.connect((node["NodeManagerAddress"], node["NodeManagerPort"]))
            except OSError as error:
                return isinstance(error, ConnectionRefusedError)
        return False

    return {node["NodeID"]: node for node in ray.nodes() if node["Alive"] and not refuses(node)}


def ask_autoscaler(gpus: int) -> None:
    """For a cluster of at least so many GPUs. It takes the place of the last such request."""
    request_resources(bundles=[{"GPU": 1}] * gpus)


class Stock(NamedTuple):
    nodes: list[Node]
    """With the GPUs that are free, or that this run holds."""
    largest_node: int
    """Its GPUs, free or not."""
    refused: dict[str, str]
    """The nodes that cannot take part, and why."""
    taken: int = 0
    """The GPUs that other jobs hold."""


class Inventory:
    """Each node is asked once what GPUs it has, and whether it sees the run's files."""

    def __init__(
        self,
        config: Config,
        shared: Sequence[Path],
        measure: Callable[[list[Node]], list[Node]],
        parcels: Sequence[Parcel] = (),
    ) -> None:
        """A node must see what is `shared`. It is sent the `parcels` that it does not see."""
        self._parcels = parcels
        self._config, self._shared, self._measure = config.cluster, shared, measure
        device, demo = config.cluster.device, (config.model.name or "").startswith("tiny")
        self._gpus_optional = device == "cpu" or (demo and device == "auto")
        self._probed: dict[str, list[Gpu]] = {}
        self._refused: dict[str, str] = {}

    @staticmethod
    def has_gpu_resource() -> bool:
        return any(node["Resources"].get("GPU") for node in ray.nodes())

    def _stand_ins(self) -> int:
        """The virtual GPUs that each node counts as, on a cluster that has no GPU resource."""
        if self._gpus_optional and not self.has_gpu_resource():
            return self._config.gpus_per_node or VIRTUAL_GPUS_PER_NODE
        return 0

    def take(self, held: Mapping[str, int] | None = None) -> Stock:
        """At the start of a run, a node that cannot take part is the user's mistake."""
        stock = self.look(held)
        for reason in stock.refused.values():
            raise UserError(reason)
        return stock

    def look(self, held: Mapping[str, int] | None) -> Stock:
        living, stand_ins, held = living_nodes(), self._stand_ins(), held or {}
        installed = {
            node_id: stand_ins or int(facts["Resources"].get("GPU", 0))
            for node_id, facts in sorted(living.items())
        }
        free = installed if stand_ins else ray_internals.free_gpus()
        with_gpus = [node_id for node_id in installed if free.get(node_id) or held.get(node_id)]
        self._probe_new(with_gpus, living)

        nodes = []
        for node_id in filter(self._probed.__contains__, with_gpus):
            facts, devices = living[node_id], [] if stand_ins else self._probed[node_id]
            # Two digits, so that like nodes stay alike.
            memory, store = (
                float(f"{facts['Resources'].get(name, inf):.2g}")
                for name in ("memory", "object_store_memory")
            )
            node = Node(node_id, facts["NodeManagerHostname"], free.get(node_id, 0))
            node = replace(node, host_memory=memory, object_store=store)
            if devices or self._config.device != "cuda":
                nodes.append(with_devices(node, devices, self._config))
        # NCCL and gloo do not mix, so real GPUs push virtual ones out.
        nodes = self._measure([node for node in nodes if not node.virtual] or nodes)
        told = []
        for node in nodes:
            gpus = min(node.gpus + held.get(node.id, 0), installed[node.id])
            try:
                told.append(as_told(replace(node, gpus=gpus), self._config, installed[node.id]))
            except UserError as error:
                self._refused[node.id] = f"On {node.host}: {error}"
        taken = sum(installed[n] - free.get(n, 0) - held.get(n, 0) for n in installed)
        return Stock(told, max(installed.values(), default=0), dict(self._refused), max(taken, 0))

    def _probe_new(self, node_ids: list[str], living: dict[str, dict[str, Any]]) -> None:
        new = [n for n in node_ids if n not in self._probed and n not in self._refused]
        if not new:
            return
        self._raise_in_an_outage()
        answers = {
            node_id: _probe.options(**on_node(node_id)).remote(
                self._shared, self._parcels, self._config.device == "cpu"
            )
            for node_id in new
        }
        ray.wait(list(answers.values()), num_returns=len(answers), timeout=PROBE_SECONDS)
        found: dict[str, Findings] = {}
        errors: dict[str, Exception] = {}
        for node_id, answer in answers.items():
            try:
                found[node_id] = ray.get(answer, timeout=0)
            except ray.exceptions.RayError as error:
                errors[node_id] = error
        for parcel in self._parcels:
            if lacking := [n for n, f in found.items() if parcel in f.wanted and not f.unseen]:
                errors |= deliver(parcel, lacking)
        for node_id in answers:
            host = living[node_id]["NodeManagerHostname"]
            if node_id in errors:  # unless it raised the error itself, it is asked again
                if isinstance(errors[node_id], ray.exceptions.RayTaskError):
                    self._raise_in_an_outage()
                    self._refused[node_id] = _why_not(host, errors[node_id])
            elif unseen := found[node_id].unseen:
                self._refused[node_id] = (
                    f"The node {host} does not see {unseen[0].parent}. Set run.dir or "
                    "checkpoint.dir to a folder that all nodes share, or to an s3:// URL."
                )
            else:
                self._probed[node_id] = found[node_id].gpus

    def _raise_in_an_outage(self) -> None:
        """A node is to blame only if the driver reaches the store, before and after."""
        for path in self._shared:
            _sees(path)


def _why_not(host: str, error: Any) -> str:
    if isinstance(error.cause, UserError | OSError):
        return f"On {host}: {error.cause}"
    return (
        f"The node {host} cannot run orchestrator. Install the same version on every node. "
        f"It said: {str(error).strip().splitlines()[-1]}"
    )
