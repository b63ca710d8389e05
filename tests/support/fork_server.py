"""Forks Ray's workers and agents from one process that has already imported Ray and torch.

A worker then starts in under a second, where its imports alone take five. The raylet still starts
a process, which `fork_hook/sitecustomize.py` turns into a proxy of the fork. The fork is killed,
stopped and continued whenever its proxy is, so `kill_node` and `freeze_node` work as usual.

The server imports neither `orchestrator` nor `strategies`, so each fork imports the copy on its
own path. A fork also imports the module that its variable IMPORT_IN_WORKERS names, if any.
"""

import gc
import importlib
import marshal
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
from collections import defaultdict
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import psutil

from tests.support.namespaces import join

HOOK = str(Path(__file__).with_name("fork_hook"))
POLL_SECONDS = 0.05
READ_AT_IMPORT = {
    "RAY_AUTH_MODE": "token",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
    "CUDA_VISIBLE_DEVICES": "",
}
"""These are read as the libraries are imported. Ray's have the embedded cluster's values."""
PRELOADED = """
    aiohttp.web
    ray._private.runtime_env.agent.runtime_env_consts
    ray._private.runtime_env.context
    ray._private.workers.default_worker
    ray.autoscaler.sdk
    ray.dashboard.agent
    ray.dashboard.modules.aggregator.aggregator_agent
    ray.dashboard.modules.event.event_agent
    ray.dashboard.modules.job.job_agent
    ray.dashboard.modules.log.log_agent
    ray.dashboard.modules.reporter.reporter_agent
    torch._dynamo
    torch._refs
    torch.distributed.checkpoint
    torch.distributed.fsdp
    torch.fx.experimental.symbolic_shapes
    transformers.models.auto.modeling_auto
    transformers.models.auto.tokenization_auto
    transformers.models.llama.modeling_llama
""".split()  # noqa: SIM905


@contextmanager
def serving():
    """Has the server fork the workers and agents of each cluster that starts inside the block."""
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as folder,
        socket.socket(socket.AF_UNIX) as listener,
    ):
        listener.bind(address := f"{folder}/socket")
        listener.listen(256)
        server = subprocess.Popen(
            [sys.executable, "-m", __name__, str(listener.fileno())],
            cwd=Path(__file__).parents[2],
            env=os.environ | READ_AT_IMPORT,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            pass_fds=[listener.fileno()],
            start_new_session=True,
        )
        listener.close()
        assert server.stdout.readline() == b"ready\n"
        path = os.pathsep.join(filter(None, [HOOK, os.environ.get("PYTHONPATH")]))
        with (
            server,
            patch.dict(os.environ, FORK_SERVER=address, PYTHONPATH=path),
            patch.object(sys, "path", [HOOK, *sys.path]),
        ):
            yield


def descendants(pid):
    """Returns the processes below `pid`, including the fork of each proxy among them."""
    below = defaultdict(list)
    for process in psutil.process_iter(["ppid", "cmdline"]):
        below[process.info["ppid"]].append(process.pid)
        if (words := process.info["cmdline"]) and words[0] == "proxy-of":
            below[process.pid].append(int(words[-1]))
    pids, found = list(below[pid]), []
    for child in pids:
        pids += below[child]
        with suppress(psutil.NoSuchProcess):
            found.append(psutil.Process(child))
    return found


class Fork(NamedTuple):
    pid: int
    proxy: int
    proxy_parent: int
    connection: socket.socket


def _preload():
    gc.disable()
    with runpy.run_path("orchestrator/config/imports.py")["without_unused_packages"]():
        for name in PRELOADED:
            importlib.import_module(name)
    gc.freeze()
    gc.enable()


def _follow(fork, stopped):
    """Gives the fork the state of its proxy. Returns False once the fork has ended."""
    pid, status = os.waitpid(fork.pid, os.WNOHANG)
    if pid:
        with suppress(OSError), fork.connection:
            fork.connection.sendall(b"%d\n" % (os.waitstatus_to_exitcode(status) % 256))
        stopped.discard(pid)
        return False
    try:
        state, parent = Path(f"/proc/{fork.proxy}/stat").read_text().rpartition(")")[2].split()[:2]
    except OSError:
        state, parent = "Z", 0
    if state == "Z" or int(parent) != fork.proxy_parent:
        os.kill(fork.pid, signal.SIGKILL)
    elif (state == "T") != (fork.pid in stopped):
        os.kill(fork.pid, signal.SIGSTOP if state == "T" else signal.SIGCONT)
        stopped ^= {fork.pid}
    return True


def _serve(listener):
    """Returns in each fork, with its request. The server itself exits when its input closes."""
    forks, stopped = [], set()
    while True:
        events = select.poll()
        for file in (listener, sys.stdin):
            events.register(file, select.POLLIN)
        for fork in forks:  # With no event asked for, this wakes only when the proxy dies.
            events.register(fork.connection, 0)
        ready = dict(events.poll(1000 * POLL_SECONDS))
        if sys.stdin.fileno() in ready:
            for fork in forks:
                os.kill(fork.pid, signal.SIGKILL)
            os._exit(0)
        if listener.fileno() in ready:
            connection = listener.accept()[0]
            streams = socket.recv_fds(connection, 1, 3)[1]
            with suppress(OSError, EOFError), connection.makefile("rb") as file:
                proxy, parent, *request = marshal.loads(file.read())
                if not (pid := os.fork()):
                    for other in (listener, connection, *(fork.connection for fork in forks)):
                        other.close()
                    try:
                        join(proxy)  # The proxy may be on one of the tests' hosts.
                    except OSError:  # It has died, and this fork must not go on as a server.
                        os._exit(1)
                    return streams, *request
                forks.append(Fork(pid, proxy, parent, connection))
                connection.sendall(b"%10d" % pid)
            for stream in streams:
                os.close(stream)
        forks = [fork for fork in forks if _follow(fork, stopped)]


def _run(streams, argv, path, env, cwd):
    from ray._private.authentication_test_utils import reset_auth_token_state
    from ray._private.utils import get_visible_accelerator_ids
    from ray._private.worker import global_worker

    os.setsid()
    os.chdir(cwd)
    for target, stream in enumerate(streams):
        os.dup2(stream, target)
        os.close(stream)
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(write_through=True)
    os.environ.clear()
    os.environ.update(env)
    if "/workers/" not in argv[0]:  # An agent quits unless this process is its parent.
        os.environ["RAY_RAYLET_PID"] = str(os.getppid())
    reset_auth_token_state()
    global_worker.original_visible_accelerator_ids = get_visible_accelerator_ids()
    tempfile.tempdir = None
    sys.argv, sys.path[:] = argv, [str(Path(argv[0]).parent), *path]
    importlib.invalidate_caches()
    if module := env.get("IMPORT_IN_WORKERS"):
        importlib.import_module(module)
    runpy.run_path(argv[0], run_name="__main__")


if __name__ == "__main__":
    _preload()
    print("ready", flush=True)
    _run(*_serve(socket.socket(fileno=int(sys.argv[1]))))
