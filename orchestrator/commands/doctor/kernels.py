"""This module checks each optimised kernel against its reference, on one GPU of each node."""

from orchestrator.cluster.diagnostic_pool import Call, DiagnosticPool, reason_for
from orchestrator.commands.doctor.diagnosis import Check, location_of
from orchestrator.config.schema import TrainConfig
from strategies.grid import ParallelDims

HANG_TIMEOUTS = 12
"""Compiling can take minutes, because Inductor's cache is empty on a new node."""
REMEDY = (
    "A run falls back to the reference, which is slower. Install the same supported torch on every "
    "node, and for compiled code a C++ compiler and Python's headers too. To accept the slower "
    "reference, set train.kernels=reference."
)


def check_fast_paths(pool: DiagnosticPool, train: TrainConfig, gpus: Check) -> Check:
    """Runs the check. A GPU that failed the `gpus` check is used only if its node has no other."""
    if train.kernels == "reference":
        return Check("kernels", "train.kernels=reference uses no fast path.", skipped=True)
    check = Check("kernels")
    faulty = {(problem.node, problem.gpu) for problem in gpus.problems}
    calls = {}
    for node, workers in pool.by_node().items():
        worker = min(workers, key=lambda one: (one.node.id, one.index) in faulty)
        compiles = train.compile is True or (train.compile is not False and not node.virtual)
        calls[worker] = Call([worker], _check_kernels, (compiles,))
    for worker, result in pool.run(calls, hang_timeouts=HANG_TIMEOUTS).items():
        node = worker.node
        if result.failure:
            message = f"{worker} could not check the fast paths. {reason_for(result.failure)}"
            check.report(message, "If it happens again, set train.kernels=reference.", worker)
            pool.kill(worker)
            continue
        for path, reason in result.result.items():
            row = {"path": path, "result": "failed" if reason else "ok"}
            check.measurements.append(location_of(node) | row)
            if reason:
                message = f'The fast path "{path}" fails on {node}: {reason.rstrip(".")}.'
                check.report(message, REMEDY, node)
    paths = dict.fromkeys(entry["path"] for entry in check.measurements)
    check.summary = f"These were compared with their references: {', '.join(paths) or 'none'}."
    return check


def _check_kernels(grid: ParallelDims, compiles: bool) -> dict[str, str | None]:
    from strategies.verify.kernels import check_kernels

    return check_kernels(grid.device, compile=compiles)
