"""This module checks each GPU's results, and compares its speed with its peers and its specs."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from math import inf
from typing import Any

import torch

from orchestrator.cluster.diagnostic_pool import Call, DiagnosticPool, GpuWorker, reason_for
from orchestrator.commands.doctor.diagnosis import Check, location_of
from orchestrator.commands.doctor.outliers import find_slow, peer_speeds
from orchestrator.common.format import pluralize
from orchestrator.engine.probe import measure_gpu
from orchestrator.engine.selftest import SelfTest, self_test
from orchestrator.planner.hardware import Node
from strategies.grid import ParallelDims

SPEEDS = {
    "tensor": ("multiplies matrices", "TFLOP/s", 1e12),
    "memory": ("copies its memory", "GB/s", 1e9),
    "pcie": ("reads the host's memory", "GB/s", 1e9),
}
"""Each measured speed has a phrase for messages, a unit, and the size of that unit."""
MIN_SHARE_OF_PEERS = {"tensor": 0.8, "memory": 0.8, "pcie": 0.4}
MIN_SHARE_OF_VIRTUAL_PEERS = 0.5
"""A core whose other hardware thread is busy can lose almost half of its speed."""
MIN_SHARE_OF_CATALOGUE = {"tensor": 0.4, "memory": 0.5, "pcie": 0.1}
MIN_TENSOR_SHARE_OF_A_PCIE_CARD = 0.25
"""A card such as the T4 reaches its power limit far below its advertised peak."""
Speed = tuple[GpuWorker, str]
"""This names one measurement: a worker, and a key of `SPEEDS`."""
Speeds = Mapping[Speed, float]


def check_gpus(pool: DiagnosticPool) -> Check:
    check, workers = Check("gpus"), pool.workers

    def on_each(function: Callable[..., Any]) -> dict[GpuWorker, Any]:
        results = {}
        calls = {worker: Call([worker], function, (worker.node.bf16,)) for worker in pool.workers}
        for worker, result in pool.run(calls).items():
            if result.failure:
                message = f"{worker} failed while it was checked. {reason_for(result.failure)}"
                check.report(message, _remedy_for_fault(worker), worker)
                pool.kill(worker)
            else:
                results[worker] = result.result
        return results

    def measure() -> dict[Speed, float]:
        results = on_each(_measure).items()
        return {(w, name): found[name] for w, found in results for name in SPEEDS if name in found}

    errors = wrong_results(on_each(_self_test))
    for worker, error in errors.items():
        check.report(f"{worker} computes wrongly: {error}.", _remedy_for_fault(worker), worker)

    speeds, slower_than = find_slow(measure, _kind_of_speed, _min_share)
    slow = set()
    for (worker, name), reason in slow_speeds(speeds, slower_than):
        check.report(f"{worker} is slow: {reason}.", _remedy_for_slowness(worker, name), worker)
        slow.add(worker)

    peers = peer_speeds(speeds, _kind_of_speed)
    verdicts = {"failed": set(workers) - set(pool.workers), "wrong": set(errors), "slow": slow}
    for worker in workers:
        result = ", ".join(word for word, group in verdicts.items() if worker in group) or "ok"
        figures = _figures(worker, speeds, peers)
        check.measurements.append(location_of(worker) | figures | {"result": result})
    passed = sum(row["result"] == "ok" for row in check.measurements)
    check.summary = f"{passed} of {pluralize(len(workers), 'GPU')} passed for results and speed."
    return check


def wrong_results(tests: Mapping[GpuWorker, SelfTest]) -> dict[GpuWorker, str]:
    """Describes each GPU that differs from the reference, or by even one bit from most peers."""
    wrong = {worker: "; ".join(test.errors) for worker, test in tests.items() if test.errors}
    groups: dict[Hashable, dict[GpuWorker, str]] = defaultdict(dict)
    for worker, test in tests.items():
        if worker not in wrong:
            for operation, digest in test.digests.items():
                groups[_kind(worker.node), test.platform, operation][worker] = digest
    for (*_, operation), digests in groups.items():  # type: ignore[misc]
        votes = Counter(digests.values())
        for worker, digest in digests.items():
            if 2 * votes[digest] <= len(digests):
                others, peers = len(digests) - votes[digest], pluralize(len(digests) - 1, "peer")
                why = f"its {operation} is not bitwise equal to that of {others} of its {peers}"
                wrong.setdefault(worker, why)
    return wrong


def slow_speeds(speeds: Speeds, slower_than: Speeds) -> Iterator[tuple[Speed, str]]:
    """Yields each speed that is too far below the peers' or the catalogue's, with the reason."""
    for key, speed in speeds.items():
        worker, name = key
        node = worker.node
        action, unit, scale = SPEEDS[name]
        found = f"it {action} at {speed / scale:,.4g} {unit}"
        peak, min_share = _catalogue_peak(node, name), MIN_SHARE_OF_CATALOGUE[name]
        if name == "tensor" and node.speeds.nvlink_gpus != inf:
            min_share = MIN_TENSOR_SHARE_OF_A_PCIE_CARD
        if key in slower_than:
            yield key, f"{found}, which is {speed / slower_than[key]:.0%} of its peers' speed"
        elif peak and speed < min_share * peak:
            yield key, f"{found}, which is {speed / peak:.0%} of the catalogue's for {node.gpu}"


def _catalogue_peak(node: Node, name: str) -> float | None:
    return getattr(node.speeds, name) if node.known and not node.virtual else None


def _kind(node: Node) -> Hashable:
    """Returns the key of a node's peers. CPUs differ, so a virtual GPU's peers share its host."""
    return node.gpu, node.host if node.virtual else None


def _kind_of_speed(key: Speed) -> Hashable:
    return _kind(key[0].node), key[1]


def _min_share(key: Speed) -> float:
    worker, name = key
    if worker.node.virtual:  # Virtual GPUs share the host's memory, so only compute counts.
        return MIN_SHARE_OF_VIRTUAL_PEERS if name == "tensor" else 0
    return MIN_SHARE_OF_PEERS[name]


def _figures(worker: GpuWorker, speeds: Speeds, peers: Speeds) -> dict[str, float | None]:
    def ratio(name: str, divisor: float | None) -> float | None:
        speed = speeds.get((worker, name))
        return speed / divisor if speed and divisor else None

    return {
        "tflops": ratio("tensor", 1e12),
        "share_of_catalogue": ratio("tensor", _catalogue_peak(worker.node, "tensor")),
        "share_of_peers": ratio("tensor", peers.get((worker, "tensor"))),
        "memory_gb_s": ratio("memory", 1e9),
        "pcie_gb_s": ratio("pcie", 1e9),
    }


def _remedy_for_fault(worker: GpuWorker) -> str:
    if worker.node.virtual:
        return "Check that host's memory, its kernel log and its torch, or leave the node out."
    return (
        f"Do not train on it. Look for errors in `nvidia-smi -q -d ECC -i {worker.index}` and for "
        f"Xid lines in `dmesg`, and have it reset or replaced. {_leave_out(worker)}"
    )


def _remedy_for_slowness(worker: GpuWorker, name: str) -> str:
    if worker.node.virtual:
        return "Every step would wait for it. Look for a CPU limit on that node, or leave it out."
    if name == "pcie":
        return (
            "Snapshots and offload would wait for it. Look for a narrow or slow PCIe link in "
            f"`nvidia-smi -q -i {worker.index}`, and have the card reseated."
        )
    return (
        "Every step would wait for it. Look for another process, a power cap or overheating in "
        f"`nvidia-smi -q -d PIDS,PERFORMANCE,POWER -i {worker.index}`. {_leave_out(worker)}"
    )


def _leave_out(worker: GpuWorker) -> str:
    return f"To leave it out, start Ray there without {worker.index} in CUDA_VISIBLE_DEVICES."


def _self_test(grid: ParallelDims, bf16: bool) -> SelfTest:
    if grid.device.type == "cpu":  # The result must not depend on a node's number of threads.
        torch.set_num_threads(1)
    return self_test(grid.device, bf16=bf16)


def _measure(grid: ParallelDims, _bf16: bool) -> dict[str, float]:
    if grid.device.type == "cpu":
        torch.set_num_threads(1)
    return measure_gpu(grid.device)
