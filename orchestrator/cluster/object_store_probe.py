"""The workers' side of the check of Ray's object store, which carries the snapshots."""

import shutil
import time
import zlib
from typing import Any, NamedTuple

import numpy as np
import ray

GET_TIMEOUT_S = 30


class Stored(NamedTuple):
    reference: Any
    checksum: int
    bytes_per_second: float
    store_bytes: int
    shm_bytes: int
    """The size of the node's /dev/shm."""


def put_object(_grid: object, size: int) -> Stored:
    """Puts up to `size` random bytes into this node's store. They go when the worker does."""
    here = ray.get_runtime_context().get_node_id()
    resources = next(node["Resources"] for node in ray.nodes() if node["NodeID"] == here)
    store_bytes = int(resources.get("object_store_memory", 0))
    content = np.random.default_rng().bytes(min(size, max(store_bytes // 4, 2**20)))
    started = time.perf_counter()
    reference = ray.put(np.frombuffer(content, np.uint8))
    speed = len(content) / (time.perf_counter() - started)
    shm_bytes = shutil.disk_usage("/dev/shm").total
    return Stored(reference, zlib.crc32(content), speed, store_bytes, shm_bytes)


def get_object(_grid: object, stored: Stored) -> float:
    """Fetches what another worker has put, and returns the bytes a second."""
    started = time.perf_counter()
    array: Any = ray.get(stored.reference, timeout=GET_TIMEOUT_S)
    speed = array.nbytes / (time.perf_counter() - started)
    if zlib.crc32(array) != stored.checksum:
        raise ValueError("the object arrived with other bytes than were put")
    return speed
