"""This module checks that workers can abort a collective and then form new process groups."""

import time

import torch

from orchestrator.cluster.diagnostic_pool import Call, DiagnosticPool, reason_for
from orchestrator.commands.doctor.diagnosis import Check
from orchestrator.common.format import format_duration, pluralize
from strategies.grid import ParallelDims

REMEDY = (
    "A failure would cost a restart of the workers, or the run. Fix the other problems first. "
    "Then check that all nodes have the same torch, and look at NCCL_DEBUG=INFO."
)
BLOCKED_SECONDS = 0.5
"""The other ranks wait for this long in their collective before the last one fails."""


def check_recovery(pool: DiagnosticPool) -> Check:
    workers = pool.workers
    if len(workers) < 2:
        return Check("recovery", "A collective needs two GPUs.", skipped=True)
    check = Check("recovery", "The ranks did not survive an aborted all-reduce.")
    failure = pool.run({0: Call(workers, _fail_in_a_collective)})[0].failure
    if not failure or failure.cause != "out_of_memory":
        reason = reason_for(failure) if failure else "It ended although one rank never took part."
        check.report(f"An all-reduce over all GPUs went wrong. {reason}", REMEDY)
        return check
    alive = set(pool.workers)
    for worker in (worker for worker in workers if worker not in alive):
        check.report(f"{worker} did not come back from an aborted all-reduce.", REMEDY, worker)
    if check.problems:
        return check

    started = time.monotonic()
    result = pool.run({0: Call(workers, _count_ranks)})[0]
    seconds = time.monotonic() - started
    if result.result != len(workers):
        reason = reason_for(result.failure) if result.failure else "Their all-reduce is wrong."
        check.report(f"The groups that were formed after an abort do not work. {reason}", REMEDY)
        return check
    check.summary = (
        f"An all-reduce over {pluralize(len(workers), 'rank')} was aborted, and the same processes "
        f"formed new groups in {format_duration(seconds)}."
    )
    return check


def _count_ranks(grid: ParallelDims) -> float:
    return grid["world"].all_reduce(torch.ones(1, device=grid.device)).item()


def _fail_in_a_collective(grid: ParallelDims) -> None:
    """Makes the last rank raise a recoverable error while the others wait in an all-reduce."""
    _count_ranks(grid)
    if grid.rank == grid["world"].size - 1:
        time.sleep(BLOCKED_SECONDS)
        raise torch.OutOfMemoryError("doctor raises this on purpose, to test an abort.")
    _count_ranks(grid)
