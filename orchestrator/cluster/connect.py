"""Attaching to a Ray cluster, or starting the embedded one."""

import logging
import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import islice
from urllib.parse import urlsplit

import psutil
import ray

from orchestrator.cluster import ray_internals
from orchestrator.cluster.embedded import EmbeddedCluster
from orchestrator.config.schema import ClusterConfig
from orchestrator.config.words import in_bytes
from orchestrator.planner.hardware import Node, as_told, described_nodes, detected
from strategies import UserError

VIRTUAL_NODES, VIRTUAL_GPUS_PER_NODE = 2, 4
WORKER_BYTES = 400 * 2**20
"""Of a process that has imported torch."""


def address_of(config: ClusterConfig) -> str | None:
    """None means the embedded cluster. A Ray job has RAY_ADDRESS set."""
    if ray.is_initialized():
        return ray.get_runtime_context().gcs_address
    address = config.address or os.environ.get("RAY_ADDRESS")
    return address if address and address != "local" else None


def embedded_nodes(config: ClusterConfig) -> list[Node]:
    """The nodes that the embedded cluster will have, known before it starts."""
    described = described_nodes(config)
    real = [] if config.device == "cpu" else ray_internals.local_gpus()
    if config.device == "cuda" and not real:
        raise UserError("cluster.device=cuda, but this machine has no GPU. Leave it at auto.")
    count = config.nodes or (1 if real else VIRTUAL_NODES)
    size = config.gpus_per_node or (max(len(real) // count, 1) if real else VIRTUAL_GPUS_PER_NODE)
    sizes = [node.gpus for node in described] if config.groups else [size] * count
    memory = psutil.virtual_memory().total
    if real and sum(sizes) > len(real):
        raise UserError(
            f"{len(sizes)} nodes with {sum(sizes)} GPUs need more than this machine's {len(real)}. "
            "Lower cluster.nodes or cluster.gpus_per_node, or set cluster.device=cpu for virtual "
            "GPUs. To ask about another cluster, use plan with cluster.gpu."
        )
    if not real and sum(sizes) * WORKER_BYTES > memory:
        raise UserError(
            f"{sum(sizes):,} virtual GPUs need more than this machine's {in_bytes(memory)}. Lower "
            "cluster.nodes, or set cluster.address. To ask about another cluster, use plan with "
            "cluster.gpu."
        )
    devices = iter(real)
    return [
        as_told(with_devices(Node(str(n), "", size, host_memory=memory), own, config), config)
        for n, size in enumerate(sizes)
        for own in [list(islice(devices, size))]
    ]


def with_devices(node: Node, devices: Sequence[ray_internals.Gpu], config: ClusterConfig) -> Node:
    """Unlike GPUs on one node all count as the one with the least memory."""
    if not devices:
        return node
    least = min(devices, key=lambda gpu: gpu.memory)
    return detected(node, least.product, least.memory, all(gpu.bf16 for gpu in devices), config)


@contextmanager
def connect(config: ClusterConfig, say: Callable[[str], None] = lambda _: None) -> Iterator[None]:
    """A connection that the caller already has is used, and left open."""
    with ExitStack() as stack:
        if not ray.is_initialized():
            stack.enter_context(ray_internals.quiet())
            address = address_of(config) or _start_embedded(config, stack, say)
            stack.callback(ray.shutdown)
            attach(address)
        yield


def _start_embedded(config: ClusterConfig, stack: ExitStack, say: Callable[[str], None]) -> str:
    cluster = stack.enter_context(EmbeddedCluster(dashboard=config.dashboard))
    if cluster.dashboard:
        token = cluster.environment["RAY_AUTH_TOKEN_PATH"]
        say(f"The dashboard is at {cluster.dashboard}. It asks for the token in {token}")
    devices = iter([] if config.device == "cpu" else ray_internals.local_gpus())
    for node in embedded_nodes(config):
        own = [] if node.virtual else [next(devices).id for _ in range(node.gpus)]
        cluster.add_node(node.gpus, own)
    stack.enter_context(ray_internals.driver_environment(cluster.environment))
    return cluster.address


def attach(address: str) -> None:
    remedy = "Check cluster.address and RAY_ADDRESS; with neither, an embedded cluster is started."
    if "://" in address:
        raise UserError(f"{address} is a URL. Give the head's HOST:PORT, or auto. {remedy}")
    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        if address != "auto":  # Ray itself would try for many minutes
            parts = urlsplit(f"//{address}")
            socket.create_connection((parts.hostname, parts.port or 6379), timeout=5).close()
        ray.init(address, logging_level=logging.CRITICAL, log_to_driver=False)
    except (OSError, ValueError, ray.exceptions.AuthenticationError) as error:
        raise UserError(f"Cannot attach to Ray at {address}: {error}\n{remedy}") from None
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_sigterm)  # ray.init has put its own handler there
