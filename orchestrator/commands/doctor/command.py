"""Attaches to the cluster, starts a worker on every free GPU, and runs the checks in turn."""

import signal
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from orchestrator.cluster.connect import address_of, connect, embedded_nodes
from orchestrator.cluster.crew import Crew
from orchestrator.cluster.diagnostic_pool import DiagnosticPool, hosts_with_free_gpus, reason_for
from orchestrator.cluster.inventory import Inventory, Stock
from orchestrator.commands.doctor.diagnosis import Check, Diagnosis, Finding
from orchestrator.commands.doctor.view import View
from orchestrator.config.schema import Config, ModelConfig
from orchestrator.config.values import changed
from orchestrator.config.words import counted

NODE_REMEDY = "Mend that node, or take it out of the cluster."
ATTEMPTS = 3
"""A node that is busy, or whose disk cache is cold, can miss the inventory's first deadline."""


def diagnose(config: Config, *, quiet: bool = False) -> Diagnosis:
    started, view = time.monotonic(), View(quiet=quiet)
    config = changed(config, {})  # This checks a Config that was made by hand.
    address = address_of(config.cluster)
    if not address:
        embedded_nodes(config.cluster)  # This refuses a cluster that the machine cannot hold.
    view.begin(f"the cluster at {address}" if address else "an embedded cluster")
    checks = {}
    with _cleaning_up_on_sigterm(), connect(config.cluster, view.say), Crew() as crew:
        for check in _checks(DiagnosticPool(crew, config.elastic.hang_timeout_s), config):
            view.show(check)
            checks[check.name] = check
    diagnosis = Diagnosis(checks, time.monotonic() - started)
    view.conclude(diagnosis)
    return diagnosis


@contextmanager
def _cleaning_up_on_sigterm() -> Iterator[None]:
    """SIGTERM would otherwise end the process at once, with the probe's files still in place."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    received = threading.Event()

    def interrupt(_number: int, _frame: object) -> None:
        received.set()
        raise KeyboardInterrupt  # In a call to Ray, a SystemExit would become exit status 1.

    signal.signal(signal.SIGTERM, interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if received.is_set():
            sys.exit(128 + signal.SIGTERM)


def _checks(pool: DiagnosticPool, config: Config) -> Iterator[Check]:
    yield _start_workers(pool, config)
    if not pool.workers:
        return
    # These import torch, which takes seconds.
    from orchestrator.commands.doctor.checkpoints import check_checkpoints, checkpoint_folder
    from orchestrator.commands.doctor.gpus import check_gpus
    from orchestrator.commands.doctor.kernels import check_fast_paths
    from orchestrator.commands.doctor.links import check_links
    from orchestrator.commands.doctor.object_store import check_object_store
    from orchestrator.commands.doctor.recovery import check_recovery

    yield (gpus := check_gpus(pool))
    # The checks that are the likeliest to cost workers come last.
    for check in (
        lambda: check_object_store(pool),
        lambda: check_checkpoints(pool, checkpoint_folder(config)),
        lambda: check_links(pool, config.cluster),
        lambda: check_recovery(pool),
        lambda: check_fast_paths(pool, config.train, gpus),
    ):
        if pool.workers:
            yield check()


def _start_workers(pool: DiagnosticPool, config: Config) -> Check:
    check, hosts = Check("cluster"), hosts_with_free_gpus()
    # For the tiny default model, CPUs would stand in for missing GPUs, and the cluster would pass.
    inventory = Inventory(replace(config, model=ModelConfig()), (), list)
    for _ in range(ATTEMPTS):
        stock = inventory.look(None)
        nodes = {node.id: node for node in stock.nodes}
        if hosts.keys() <= nodes.keys() | stock.refused.keys():
            break
    for node_id in sorted((hosts.keys() | stock.refused.keys()) - nodes.keys()):
        unusable = (
            f"Ray counts GPUs on node {node_id[:8]} on {hosts.get(node_id)}, but the node did not "
            "answer, or `nvidia-smi` shows none there."
        )
        message = stock.refused.get(node_id, unusable)
        check.problems.append(Finding("cluster", message, NODE_REMEDY, node_id, hosts.get(node_id)))
    _report_missing_gpus(check, stock)
    for failure in pool.start(stock.nodes):
        check.report(reason_for(failure), NODE_REMEDY, nodes.get(min(failure.nodes, default="")))

    kinds = Counter((len(own), node.gpu) for node, own in pool.by_node().items())
    parts = [f"{counted(count, 'node')} of {gpus} × {gpu}" for (gpus, gpu), count in kinds.items()]
    check.summary = f"Workers run on {' and '.join(parts)}." if parts else "No worker runs."
    if any(node.virtual for node in pool.by_node()):
        check.summary += " A virtual GPU is a CPU process."
    return check


def _report_missing_gpus(check: Check, stock: Stock) -> None:
    if stock.taken:
        check.report(
            f"Other jobs hold {counted(stock.taken, 'GPU')}, which could not be checked.",
            "Run doctor again when they have ended. `ray status` shows what is in use.",
            is_problem=not stock.nodes,
        )
    elif not stock.nodes and not check.problems:
        check.report(
            "The cluster has no GPU.",
            "Add nodes with GPUs, or let the autoscaler start some: doctor does not ask it for "
            "any. To check CPU processes in their place, set cluster.device=cpu.",
        )
