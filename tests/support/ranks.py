"""Runs a function on the ranks of a layout: real processes, forked with torch already imported.

They use NCCL where the machine has a GPU for each, and gloo otherwise.
"""

import multiprocessing
import os
import tempfile
import traceback
from multiprocessing.connection import wait

import torch

from orchestrator.engine import rendezvous

FORK = multiprocessing.get_context("forkserver")
FORK.set_forkserver_preload(["tests.support.preload"])


def on_ranks(layout, function, *args, timeout=300, cpu=False, listener=None):
    """Returns `function(grid, *args)` of each rank, or raises the first rank's error."""
    on_gpus = not cpu and torch.cuda.device_count() >= layout.gpus
    pipes, processes = [], []
    with tempfile.TemporaryDirectory() as folder:
        address = listener.getsockname()[:2] if listener else f"{folder}/ranks"
        try:
            for rank in range(layout.gpus):
                device = torch.device("cuda", rank) if on_gpus else torch.device("cpu")
                place = (layout, rank, device, address, None if rank else listener)
                pipe, end = FORK.Pipe(duplex=False)
                process = FORK.Process(target=_rank, args=(place, end, function, args))
                process.start()
                end.close()
                pipes.append(pipe)
                processes.append(process)
            return _collect(pipes, timeout)
        finally:
            for process in processes:
                process.kill()
                process.join()


def _collect(pipes, timeout):
    results = {}
    while waiting := [pipe for pipe in pipes if pipe not in results]:
        ready = wait(waiting, timeout)
        assert ready, f"the ranks hang: {[pipes.index(pipe) for pipe in waiting]}"
        for pipe in ready:
            results[pipe], error, trace = pipe.recv()
            if error:
                raise error from RuntimeError(f"on rank {pipes.index(pipe)}:\n{trace}")
    return [results[pipe] for pipe in pipes]


def _rank(place, pipe, function, args):
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    meeting = rendezvous.Meeting()
    try:
        pipe.send((function(meeting.join(*place), *args), None, None))
    except Exception as error:
        pipe.send((None, error, traceback.format_exc()))
    multiprocessing.parent_process().join()  # the others may still need this rank's sockets
