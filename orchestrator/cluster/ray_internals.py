"""Every use of Ray's private parts. The cluster tests fail when an upgrade moves one."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from ray._private import ray_constants, state, utils, worker
from ray._private.authentication_test_utils import reset_auth_token_state
from ray._private.thirdparty import pynvml
from ray._raylet import GcsClient  # type: ignore[attr-defined]
from ray.core.generated import autoscaler_pb2

from orchestrator.cluster.pci import refuse_unusable_gpus
from strategies import UserError


class Gpu(NamedTuple):
    id: str
    """As `CUDA_VISIBLE_DEVICES` names it."""
    product: str
    memory: int
    bf16: bool


def local_gpus() -> list[Gpu]:
    """The real GPUs that this process may use, found without torch."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible in ("", "-1", "NoDevFiles"):
        return []
    try:
        pynvml.nvmlInit()
        every = map(str, range(pynvml.nvmlDeviceGetCount()))
        gpus = list(map(_describe, visible.split(",") if visible else every))
        pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        if error.value in (
            pynvml.NVML_ERROR_LIBRARY_NOT_FOUND,
            pynvml.NVML_ERROR_DRIVER_NOT_LOADED,
        ):
            refuse_unusable_gpus()
            return []
        raise UserError(
            f"The NVIDIA driver does not work ({error}). Mend it, or set cluster.device=cpu."
        ) from None
    return gpus


def machine_gpu_count() -> int:
    """Counts the NVIDIA GPUs of this machine or container, whatever `CUDA_VISIBLE_DEVICES` says."""
    pynvml.nvmlInit()
    try:
        return pynvml.nvmlDeviceGetCount()
    finally:
        pynvml.nvmlShutdown()


def usable_cores() -> int:
    """Counts the cores that this process may use, within its affinity and its container's quota."""
    quota = utils.get_num_cpus(override_docker_cpu_warning=True)
    return min(int(quota), len(os.sched_getaffinity(0)))


def _describe(name: str) -> Gpu:
    by_index, by_uuid = pynvml.nvmlDeviceGetHandleByIndex, pynvml.nvmlDeviceGetHandleByUUID
    gpu = by_index(int(name)) if name.isdigit() else by_uuid(name)
    whole = pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(gpu) if "MIG" in name else gpu
    # torch's own test for bf16 counts emulation, which a T4 passes.
    bf16 = pynvml.nvmlDeviceGetCudaComputeCapability(whole)[0] >= 8
    return Gpu(name, pynvml.nvmlDeviceGetName(gpu), pynvml.nvmlDeviceGetMemoryInfo(gpu).total, bf16)


def free_gpus() -> dict[str, int]:
    """By node id."""
    free = state.available_resources_per_node()
    return {node: int(resources.get("GPU", 0)) for node, resources in free.items()}


def draining_nodes() -> set[str]:
    """Those that have notice to go."""
    return set(state.state.get_draining_nodes())


def drain(address: str, node_id: str) -> None:
    """Gives a node the notice that a cloud gives a spot instance."""
    reason = autoscaler_pb2.DrainNodeReason.Value("DRAIN_NODE_REASON_PREEMPTION")
    GcsClient(address=address).drain_node(node_id, reason, "preempted", 0)


def session_folder() -> str:
    return worker.global_worker.node.get_session_dir_path()


def own_log_files() -> list[Path]:
    """Returns the files to which Ray sends this worker's stdout and stderr, if it uses any."""
    paths = worker.global_worker.get_out_file_path(), worker.global_worker.get_err_file_path()
    return [Path(path) for path in paths if path]


@contextmanager
def quiet() -> Iterator[None]:
    """Ray prints a page about each dead worker, even with `log_to_driver=False`."""
    before, worker._worker_logs_enabled = worker._worker_logs_enabled, False
    try:
        yield
    finally:
        worker._worker_logs_enabled = before


@contextmanager
def driver_environment(variables: dict[str, str]) -> Iterator[None]:
    """Sets variables for a while, even those that Ray has already read once and for all."""
    before = {name: os.environ.get(name) for name in variables}
    multi_host = ray_constants.ENABLE_RAY_CLUSTER
    os.environ.update(variables)
    ray_constants.ENABLE_RAY_CLUSTER = False
    reset_auth_token_state()
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name, None)
            os.environ.update({} if value is None else {name: value})
        ray_constants.ENABLE_RAY_CLUSTER = multi_host
        reset_auth_token_state()
