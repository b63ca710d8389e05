"""These functions place Ray actors and tasks on a node, and wait for their results."""

import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, TypeVar

import ray
from ray.exceptions import OutOfMemoryError, RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

MAX_WAIT_SECONDS = 10**8  # A timeout that is meant as 'never' would overflow Ray's clock.
START_SECONDS = 45
"""An actor must start within this time. It would wait forever if another job took its GPU."""
Key = TypeVar("Key")


def on_node(node_id: str) -> dict[str, Any]:
    """Returns Ray's options for a process on this node. NCCL's P2P needs it to see all GPUs."""
    variables = {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}
    return {
        "num_cpus": 0,
        "scheduling_strategy": NodeAffinitySchedulingStrategy(node_id, soft=False),
        "runtime_env": {"env_vars": variables},
    }


def finished(calls: Mapping[Key, Any], wait_seconds: float = 0) -> list[Key]:
    """Waits up to `wait_seconds` for all calls. Returns the keys of those that ended or failed."""
    if not calls:
        return []
    wait_seconds = min(wait_seconds, MAX_WAIT_SECONDS)
    done = set(ray.wait(list(calls.values()), num_returns=len(calls), timeout=wait_seconds)[0])
    return [key for key, call in calls.items() if call in done]


def results_by(calls: Mapping[Key, Any], deadline: float) -> dict[Key, Any]:
    """Returns the results of the calls that succeed by `deadline`, a `time.monotonic()` value."""
    results = {}
    for key in finished(calls, max(deadline - time.monotonic(), 0)):
        with suppress(RayError):
            results[key] = ray.get(calls[key])
    return results


def death_reason(error: RayError) -> str:
    """Explains why a call to an actor failed, as a clause for a message to the user."""
    if isinstance(error, RayTaskError):
        return f"it raised {str(error).strip().splitlines()[-1]}"
    if isinstance(error, OutOfMemoryError) or "low on memory" in str(error):
        return "Ray ended it, as the host ran out of memory"
    return "it was killed, or it crashed"
