"""What is the same for all our actors: where they run, and waiting for their answers."""

import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, TypeVar

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

START_SECONDS = 45
"""For an actor's process to be there. Another job may have taken its GPU first."""
PULSE_SECONDS = 1.0
Key = TypeVar("Key")


def on_node(node_id: str) -> dict[str, Any]:
    """Ray options for a process on that node which sees all its GPUs, as NCCL's fast paths need."""
    variables = {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}
    return {
        "num_cpus": 0,
        "scheduling_strategy": NodeAffinitySchedulingStrategy(node_id, soft=False),
        "runtime_env": {"env_vars": variables},
    }


def finished(calls: Mapping[Key, Any], wait_seconds: float = 0) -> list[Key]:
    """Those that have an answer or an error, once all have or the time is up."""
    refs = list(calls.values())
    done = set(ray.wait(refs, num_returns=len(refs), timeout=wait_seconds)[0]) if refs else set()
    return [key for key, call in calls.items() if call in done]


def results_by(calls: Mapping[Key, Any], deadline: float) -> dict[Key, Any]:
    """Of the calls that succeed in time."""
    results = {}
    for key in finished(calls, max(deadline - time.monotonic(), 0)):
        with suppress(RayError):
            results[key] = ray.get(calls[key])
    return results


def why_dead(call: Any) -> str | None:
    """What a finished call says of its actor's death, if it is dead."""
    try:
        ray.get(call)
    except RayTaskError as error:
        return f"it raised {str(error).strip().splitlines()[-1]}"
    except RayError as error:
        if isinstance(error, ray.exceptions.OutOfMemoryError) or "low on memory" in str(error):
            return "Ray ended it, as the host ran out of memory"
        return "it was killed, or it crashed"
    return None
