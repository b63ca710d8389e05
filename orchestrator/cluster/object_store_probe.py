"""`doctor` runs these functions on workers to check Ray's object store, which snapshots use."""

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


def put_object(_grid: object, size: int) -> Stored:
    """Puts up to `size` random bytes into this node's store. They stay until the worker ends."""
    node_id = ray.get_runtime_context().get_node_id()
    resources = next(node["Resources"] for node in ray.nodes() if node["NodeID"] == node_id)
    store_bytes = int(resources.get("object_store_memory", 0))
    content = np.random.default_rng().bytes(min(size, max(store_bytes // 4, 2**20)))
    started = time.perf_counter()
    reference = ray.put(np.frombuffer(content, np.uint8))
    speed = len(content) / (time.perf_counter() - started)
    shm_bytes = shutil.disk_usage("/dev/shm").total
    return Stored(reference, zlib.crc32(content), speed, store_bytes, shm_bytes)


def get_object(_grid: object, stored: Stored) -> float:
    """Fetches what another worker has put, and returns the speed in bytes per second."""
    started = time.perf_counter()
    array: Any = ray.get(stored.reference, timeout=GET_TIMEOUT_S)
    speed = array.nbytes / (time.perf_counter() - started)
    if zlib.crc32(array) != stored.checksum:
        raise ValueError("the object that arrived differs from the one that was put")
    return speed
