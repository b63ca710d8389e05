"""Has the fork server run Ray's workers and agents. See tests/support/fork_server.py.

Python imports this module at start-up when its folder is on PYTHONPATH.
"""

import os
import sys

SCRIPTS = (
    "/ray/_private/workers/setup_worker.py",
    "/ray/_private/workers/default_worker.py",
    "/ray/_private/runtime_env/agent/main.py",
    "/ray/dashboard/agent.py",
)


def _become_a_proxy(address):
    """Asks the server for a fork, and turns into a shell that exits when the fork does."""
    import marshal
    import socket

    connection = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)
    connection.connect(address)
    request = os.getpid(), os.getppid(), sys.argv, sys.path, dict(os.environ), os.getcwd()  # noqa: PTH109
    socket.send_fds(connection, [b"\0"], [0, 1, 2])
    connection.sendall(marshal.dumps(request))
    connection.shutdown(socket.SHUT_WR)
    pid = connection.recv(10, socket.MSG_WAITALL).decode().strip()
    os.dup2(connection.fileno(), 0)
    os.execv("/bin/sh", ["proxy-of", "-c", "read status; exit ${status:-1}", pid])


if sys.argv[0].endswith(SCRIPTS) and os.environ.get("FORK_SERVER"):
    _become_a_proxy(os.environ["FORK_SERVER"])
