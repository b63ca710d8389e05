"""Runs a function on the ranks of a layout: real processes, forked with torch already imported.

They use NCCL where the machine has a GPU for each, and gloo otherwise.
"""

import multiprocessing
import os
import socket
import traceback
from multiprocessing.connection import wait

import torch

from orchestrator.engine import rendezvous

FORK = multiprocessing.get_context("forkserver")
FORK.set_forkserver_preload(["tests.support.preload"])


def on_ranks(layout, function, *args, timeout=300, cpu=False):
    """Returns `function(grid, *args)` of each rank, or raises the first rank's error."""
    on_gpus = not cpu and torch.cuda.device_count() >= layout.gpus
    with socket.create_server(("127.0.0.1", 0)) as listener:
        pipes = [FORK.Pipe(duplex=False) for _ in range(layout.gpus)]
        processes = [
            FORK.Process(target=_rank, args=(layout, rank, on_gpus, listener, end, function, args))
            for rank, (_, end) in enumerate(pipes)
        ]
        for process, (_, end) in zip(processes, pipes, strict=True):
            process.start()
            end.close()
    try:
        return _collect([start for start, _ in pipes], timeout)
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


def _rank(layout, rank, on_gpus, listener, pipe, function, args):
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    device = torch.device("cuda", rank) if on_gpus else torch.device("cpu")
    try:
        address = listener.getsockname()
        grid = rendezvous.join(layout, rank, device, address, None if rank else listener)
        pipe.send((function(grid, *args), None, None))
    except Exception as error:
        pipe.send((None, error, traceback.format_exc()))
    multiprocessing.parent_process().join()  # the others may still need this rank's sockets
