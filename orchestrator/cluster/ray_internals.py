"""This module has every use of Ray's private APIs. The cluster tests fail if one of them moves."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ray._private import ray_constants, state, utils, worker
from ray._private.authentication_test_utils import reset_auth_token_state
from ray._raylet import GcsClient, ObjectRef  # type: ignore[attr-defined]
from ray.core.generated import autoscaler_pb2

from orchestrator.common.secrets import hide_secrets

HEAD_RESOURCE = "node:__internal_head__"


def usable_cores() -> int:
    """Counts the cores that this process may use, within its affinity and its container's quota."""
    quota = utils.get_num_cpus(override_docker_cpu_warning=True)
    return min(int(quota), len(os.sched_getaffinity(0)))


def free_gpus() -> dict[str, int]:
    """Maps each node's id to the number of its GPUs that no actor or task has reserved."""
    free = state.available_resources_per_node()
    return {node: int(resources.get("GPU", 0)) for node, resources in free.items()}


def draining_nodes() -> set[str]:
    """Returns the ids of the nodes that Ray is draining, for example after a preemption notice."""
    return set(state.state.get_draining_nodes())


def drain(address: str, node_id: str) -> None:
    """Gives a node a preemption notice, as a cloud does before it reclaims a spot instance."""
    reason = autoscaler_pb2.DrainNodeReason.Value("DRAIN_NODE_REASON_PREEMPTION")
    GcsClient(address=address).drain_node(node_id, reason, "preempted", 0)


def ping_head(timeout_s: float) -> None:
    """Raises unless Ray's head answers in time."""
    worker.global_worker.gcs_client.check_alive([], timeout=timeout_s)


def has_job_ended(job_id: str, timeout_s: float) -> bool:
    """Asks Ray's head whether this job's driver has ended. A driver that is only paused has not."""
    jobs = worker.global_worker.gcs_client.get_all_job_info(
        job_or_submission_id=job_id,
        skip_submission_job_info_field=True,
        skip_is_running_tasks_field=True,
        timeout=timeout_s,
    )
    return all(job.is_dead for job in jobs.values())


def read_from_head(namespace: str, key: str, timeout_s: float | None) -> bytes | None:
    """Reads from the key-value store of Ray's head. Raises a `RayError` if that does not answer."""
    client = worker.global_worker.gcs_client
    return client.internal_kv_get(key.encode(), namespace.encode(), timeout_s)


def write_to_head(namespace: str, key: str, value: bytes | None, timeout_s: float | None) -> None:
    """Writes what `read_from_head` reads. A value of None deletes the key."""
    client = worker.global_worker.gcs_client
    if value is None:
        client.internal_kv_del(key.encode(), False, namespace.encode(), timeout_s)
    else:
        client.internal_kv_put(key.encode(), value, True, namespace.encode(), timeout_s)


def process_ids(node: Any) -> list[int]:
    """Returns the pids of the processes that `Cluster.add_node` started for this node."""
    return [info.process.pid for infos in node.all_processes.values() for info in infos]


def get_from_this_node(object_id: bytes) -> Any:
    """Returns a value in this node's object store, or None. Unlike `ray.get`, it needs no owner."""
    references: list[Any] = [ObjectRef(object_id)]
    this = worker.global_worker
    found = this.core_worker.get_if_local(references)
    return None if found[0].data is None else this.deserialize_objects(found, references, {})[0]


def session_folder() -> str:
    """Returns the folder in which Ray keeps this cluster's files on this node."""
    return worker.global_worker.node.get_session_dir_path()


def worker_log_files() -> list[Path]:
    """Returns the files to which Ray sends this worker's stdout and stderr, if it uses any."""
    paths = worker.global_worker.get_out_file_path(), worker.global_worker.get_err_file_path()
    return [Path(path) for path in paths if path]


@contextmanager
def quiet() -> Iterator[None]:
    """Hides the page that Ray prints about each dead worker, even with `log_to_driver=False`."""
    before, worker._worker_logs_enabled = worker._worker_logs_enabled, False
    try:
        yield
    finally:
        worker._worker_logs_enabled = before


@contextmanager
def command_without_secrets() -> Iterator[None]:
    """Hides the secrets in the command line that `ray.init` records for Ray's dashboard."""
    original = utils.get_entrypoint_name
    utils.get_entrypoint_name = lambda: hide_secrets(original())
    try:
        yield
    finally:
        utils.get_entrypoint_name = original


@contextmanager
def driver_environment(variables: dict[str, str]) -> Iterator[None]:
    """Applies an embedded cluster's variables inside the block, even those that Ray has cached."""
    multi_host, ray_constants.ENABLE_RAY_CLUSTER = ray_constants.ENABLE_RAY_CLUSTER, False
    try:
        with with_variables(variables):
            reset_auth_token_state()
            yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = multi_host
        reset_auth_token_state()


@contextmanager
def with_variables(variables: Mapping[str, str | None]) -> Iterator[None]:
    """Sets variables that Ray reads, inside the block. A value of None unsets its variable."""

    def apply(values: Mapping[str, str | None]) -> None:
        for name, value in values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

    before = {name: os.environ.get(name) for name in variables}
    apply(variables)
    try:
        yield
    finally:
        apply(before)
