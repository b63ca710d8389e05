"""Runs a function on the ranks of a layout: real processes, forked with torch already imported.

They use NCCL where the machine has a GPU for each, and gloo otherwise.
"""

import gc
import multiprocessing
import os
import tempfile
import traceback
from contextlib import suppress
from multiprocessing.connection import wait

import torch

from orchestrator.engine import rendezvous

FORK = multiprocessing.get_context("forkserver")
FORK.set_forkserver_preload(["tests.support.preload"])
_SHARED = []


def on_ranks(layout, function, *args, timeout=300, cpu=False, listener=None, shared=False):
    """Returns `function(grid, *args)` of each rank, or raises the first rank's error.

    A function that patches nothing may run on `shared` processes. Those live from layout to layout,
    as workers do, and so pay once for what is slow the first time.
    """
    on_gpus = not cpu and torch.cuda.device_count() >= layout.gpus
    ranks = _SHARED if shared and not on_gpus else []
    ranks += [_start() for _ in range(layout.gpus - len(ranks))]
    pipes, results = [pipe for _, pipe in ranks[: layout.gpus]], None
    with tempfile.TemporaryDirectory() as folder:
        address = listener.getsockname()[:2] if listener else f"{folder}/ranks"
        try:
            for rank, pipe in enumerate(pipes):
                device = torch.device("cuda", rank) if on_gpus else torch.device("cpu")
                place = (layout, rank, device, address, None if rank else listener)
                pipe.send((place, function, args))
            return (results := _collect(pipes, timeout))
        finally:
            while ranks and (results is None or ranks is not _SHARED):
                process, _ = ranks.pop()
                process.kill()
                process.join()


def _start():
    pipe, end = FORK.Pipe()
    (process := FORK.Process(target=_serve, args=(end,), daemon=True)).start()
    end.close()
    return process, pipe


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


def _serve(pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    meeting = None
    with suppress(EOFError):
        while True:
            place, function, args = pipe.recv()
            if meeting:  # only now, as the others may have needed this rank's sockets
                meeting.leave()
                gc.collect()
            meeting = rendezvous.Meeting()
            try:
                pipe.send((function(meeting.join(*place), *args), None, None))
            except Exception as error:
                pipe.send((None, error, traceback.format_exc()))
