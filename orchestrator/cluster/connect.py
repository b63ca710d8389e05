"""Attaching to a Ray cluster, or starting the embedded one."""

import logging
import os
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from urllib.parse import urlsplit

import ray

from orchestrator.cluster import ray_internals
from orchestrator.cluster.embedded import EmbeddedCluster
from orchestrator.config.schema import ClusterConfig
from orchestrator.planner.shape import Node
from strategies import UserError

VIRTUAL_NODES, VIRTUAL_GPUS_PER_NODE = 2, 4


def address_of(config: ClusterConfig) -> str | None:
    """None means the embedded cluster. A Ray job has RAY_ADDRESS set."""
    if ray.is_initialized():
        return ray.get_runtime_context().gcs_address
    address = config.address or os.environ.get("RAY_ADDRESS")
    return address if address and address != "local" else None


def embedded_nodes(config: ClusterConfig) -> list[Node]:
    """The nodes that the embedded cluster will have, known before it starts."""
    real = [] if config.device == "cpu" else ray_internals.local_gpus()
    if not real:
        if config.device == "cuda":
            raise UserError("cluster.device=cuda, but this machine has no GPU. Leave it at auto.")
        gpus = config.gpus_per_node or VIRTUAL_GPUS_PER_NODE
        return [Node(str(n), "", gpus) for n in range(config.nodes or VIRTUAL_NODES)]
    nodes = config.nodes or 1
    gpus = config.gpus_per_node or max(len(real) // nodes, 1)
    if nodes * gpus > len(real):
        raise UserError(
            f"{nodes} nodes of {gpus} GPUs need more than this machine's {len(real)}. Lower "
            "cluster.nodes or cluster.gpus_per_node, or set cluster.device=cpu for virtual GPUs."
        )
    return [Node(str(n), "", gpus, virtual=False) for n in range(nodes)]


@contextmanager
def connect(config: ClusterConfig) -> Iterator[None]:
    """A connection that the caller already has is used, and left open."""
    with ExitStack() as stack:
        if not ray.is_initialized():
            stack.enter_context(ray_internals.quiet())
            address = address_of(config) or _start_embedded(config, stack)
            stack.callback(ray.shutdown)
            attach(address)
        yield


def _start_embedded(config: ClusterConfig, stack: ExitStack) -> str:
    cluster = stack.enter_context(EmbeddedCluster())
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
