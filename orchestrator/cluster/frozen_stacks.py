"""This module reads the stacks of a worker that answers no call: it holds the GIL, or is stopped.

`faulthandler` writes them from a signal handler, which needs no GIL. A Ray task on the worker's
node sends the signal, and reads the file.
"""

import faulthandler
import os
import signal
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import ray

from orchestrator.cluster import ray_internals
from orchestrator.cluster.actors import on_node

SIGNAL = signal.SIGUSR2
WRITE_SECONDS, POLL_SECONDS = 1.0, 0.02


def _file_of(node_id: str, pid: int) -> Path:
    return Path(ray_internals.session_folder(), f"stacks-{node_id[:8]}-{pid}")


def enable() -> None:
    """Makes this worker write its stacks when it gets `SIGNAL`."""
    path = _file_of(ray.get_runtime_context().get_node_id(), os.getpid())
    with suppress(OSError):  # The node's disk may be full.
        faulthandler.register(SIGNAL, path.open("w"))


def _read(node_id: str, pid: int) -> str:
    path, process = _file_of(node_id, pid), psutil.Process(pid)
    size = start = path.stat().st_size  # Without the file there is no handler, and this raises.
    was_stopped = process.status() == psutil.STATUS_STOPPED
    process.send_signal(SIGNAL)
    if was_stopped:  # A stopped process handles no signal, so it runs for a moment.
        process.resume()
    deadline = time.monotonic() + WRITE_SECONDS
    while time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)
        before, size = size, path.stat().st_size
        if start < before == size:
            break
    if was_stopped:
        process.suspend()
    state = "was stopped by a signal" if was_stopped else f"is {process.status()}"
    return f"It does not answer, and its process {state}.\n{path.read_text(errors='replace')}"


_read_on_node = ray.remote(max_retries=0)(_read)


def request(node_id: str, pid: int | None) -> Any:
    """Returns a Ray call, whose result is the text of this worker's stacks."""
    return _read_on_node.options(**on_node(node_id)).remote(node_id, pid)
