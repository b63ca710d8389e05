"""Moves a thread into another process's namespaces. Python has `os.setns` only from 3.12 on."""

import ctypes
import os
from contextlib import suppress
from pathlib import Path

CLONE_FS = 0x200
_LIBC = ctypes.CDLL(None, use_errno=True)


def join(pid):
    """Gives this thread, and whatever it starts, the network, name and mounts of that process."""
    for kind in ("net", "uts", "mnt"):
        theirs = Path(f"/proc/{pid}/ns/{kind}")
        if theirs.readlink() == Path(f"/proc/thread-self/ns/{kind}").readlink():
            continue
        folder = Path.cwd()
        with theirs.open() as namespace:
            # A thread can change its mounts only once it has a working directory of its own.
            if _LIBC.unshare(CLONE_FS) or _LIBC.setns(namespace.fileno(), 0):
                raise OSError(ctypes.get_errno(), f"Cannot join {theirs}")
        with suppress(FileNotFoundError):
            os.chdir(folder)
