"""This module locks a folder for one process. A lock whose holder has died needs no removing.

It uses `flock` where the file system has it. S3 has no locks, and Lustre and NFS may be mounted
without them. There the holder shows that it is alive by rewriting a lease file.
"""

import errno
import fcntl
import json
import os
import random
import socket
import threading
import time
import uuid
from contextlib import suppress
from math import inf
from pathlib import Path
from typing import IO, Any, Self

import psutil

from orchestrator.common.storage import is_url, read_whole
from strategies import UserError

LOCK, LEASE = ".lock", ".lease"
NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
LEASE_RENEWAL_SECONDS, LEASE_TIMEOUT_RENEWALS = 2, 4
"""A lease that misses this many renewals in a row belongs to a dead process."""
LEASE_FRESH_SECONDS = 60
"""A reader that cannot wait for a renewal goes by the lease's time, and clocks may differ."""


class Locked(UserError):
    """Another process holds the lock. The text names its host, if that is known."""


class FolderLock:
    """This lock creates its folder if needed. On release, it removes that folder if it is empty.

    Locks with different values of `suffix` are independent of each other. With `wait`, the `with`
    statement waits for the lock.
    """

    def __init__(self, folder: Path, suffix: str = "", *, wait: bool = False) -> None:
        self.folder, self._suffix, self._wait = folder, suffix, wait
        self._created: list[Path] = []
        self._held: _Flock | _Lease | None = None

    def __enter__(self) -> Self:
        while True:
            try:
                self.acquire()
            except Locked:
                if not self._wait:
                    raise
                time.sleep(0.1)
            else:
                return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def acquire(self) -> bool:
        """Takes the lock or raises `Locked`. Returns False if this object has held it all along.

        Call it again to get the lock back after the folder was moved or removed.
        """
        if self._held and self._held.is_held():
            return False
        if self._held:
            self._held.release()
        self._held = None
        if not is_url(str(self.folder)):
            self._held = self._flock()
        self._held = self._held or _Lease(self.folder / (LEASE + self._suffix))
        return True

    def release(self) -> None:
        if self._held:
            self._held.release()
        self._held = None
        for folder in self._created:
            with suppress(OSError):
                folder.rmdir()

    def _flock(self) -> "_Flock | None":
        """Returns the lock, or None if the file system has no `flock`."""
        file = self.folder / (LOCK + self._suffix)
        for link in (path for path in file.parents if path.is_symlink() and not path.exists()):
            problem = f"it is a link to {link.readlink()}, which does not exist"
            raise FileNotFoundError(errno.ENOENT, problem, str(link))
        while True:
            self._created += [path for path in file.parents if not path.exists()]
            self.folder.mkdir(parents=True, exist_ok=True)
            try:
                lock = _Flock(file)
            except BlockingIOError:
                raise Locked from None
            except OSError as error:
                if error.errno not in NO_FLOCK:
                    raise
                file.unlink(missing_ok=True)
                return None
            if lock.is_held():  # Otherwise its last holder removed the file after we opened it.
                return lock
            lock.release()


def is_locked(folder: Path) -> bool:
    """Returns whether a living process holds the folder's lock. It writes nothing."""
    if not is_url(str(folder)):
        with suppress(OSError), (folder / LOCK).open() as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
    try:
        lease = json.loads(read_whole(folder / LEASE))
        return time.time() - lease["time"] < LEASE_FRESH_SECONDS and not _has_died_here(lease)
    except (FileNotFoundError, NotADirectoryError):
        return False
    except (ValueError, LookupError, TypeError):  # Its holder is rewriting it.
        return True


class _Flock:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._file: IO[str] = path.open("a+")
        try:
            while not self._try_to_lock():
                time.sleep(random.uniform(0, 0.01))
        except OSError:
            self._file.close()
            raise

    def _try_to_lock(self) -> bool:
        """Returns False if only `is_locked` is in the way, and raises if the lock has a holder."""
        with suppress(BlockingIOError):
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        fcntl.flock(self._file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        fcntl.flock(self._file, fcntl.LOCK_UN)
        return False

    def is_held(self) -> bool:
        with suppress(OSError):
            return os.path.samestat(os.fstat(self._file.fileno()), self._path.stat())
        return False

    def release(self) -> None:
        with self._file, suppress(OSError):
            if self.is_held() and not self._path.stat().st_size:  # Ours is always empty.
                self._path.unlink()


class _Lease:
    def __init__(self, path: Path) -> None:
        self._path, self._id = path, uuid.uuid4().hex
        self._taken_by: dict[str, Any] | None = None
        self._released, self._writing = threading.Event(), threading.Lock()
        self._wait_until_expired()
        self._renew()
        self._sleeps_since = time.monotonic()
        """The renewing thread began to sleep at this time. It is `inf` while the thread works."""
        threading.Thread(target=self._keep_renewing, daemon=True).start()

    def is_held(self) -> bool:
        """Raises `Locked` if another process has taken the lease over."""
        if _may_have_expired(self._sleeps_since):
            self._check_and_renew()
        if self._taken_by:
            raise _locked_by(self._taken_by)
        return is_url(str(self._path)) or self._path.exists()

    def release(self) -> None:
        self._released.set()
        with self._writing, suppress(Exception):  # If the store is down, the lease expires.
            if (self._read() or {}).get("driver") == self._id:
                self._path.unlink()

    def _wait_until_expired(self) -> None:
        seen = self._read()
        if seen is None or _has_died_here(seen):
            return
        for _ in range(LEASE_TIMEOUT_RENEWALS):
            time.sleep(LEASE_RENEWAL_SECONDS)
            if (now := self._read()) is None:
                return
            if now != seen:
                raise _locked_by(now or seen)

    def _keep_renewing(self) -> None:
        while not self._taken_by and not self._released.wait(LEASE_RENEWAL_SECONDS):
            self._check_and_renew()

    def _check_and_renew(self) -> None:
        with self._writing:
            was_paused, started = _may_have_expired(self._sleeps_since), time.monotonic()
            if not was_paused:  # A slow store is no pause, and must not hold up other threads.
                self._sleeps_since = inf
            with suppress(Exception):  # The next renewal tries again.
                seen = self._read()
                if seen and seen.get("driver") != self._id:
                    self._taken_by = seen
                elif seen is None and was_paused and self._path.parent.exists():
                    self._taken_by = {"driver": None}  # The other process has come and gone.
                elif self._released.is_set() or _may_have_expired(started):
                    pass  # What was read may be out of date, so it is read again before a write.
                elif seen is not None or is_url(str(self._path)):
                    self._renew()
            self._sleeps_since = time.monotonic()

    def _renew(self) -> None:
        fields = {"driver": self._id, "place": _place(), "pid": os.getpid(), "time": time.time()}
        self._path.write_text(json.dumps(fields))

    def _read(self) -> dict[str, Any] | None:
        """Returns None if there is no lease, and no fields if it is damaged or half written."""
        try:
            return dict(json.loads(read_whole(self._path)))
        except FileNotFoundError:
            return None
        except (ValueError, TypeError):
            return {}


def _may_have_expired(since: float) -> bool:
    """Returns whether a lease may have expired if its holder has done nothing `since` then."""
    return time.monotonic() - since > (LEASE_TIMEOUT_RENEWALS - 1) * LEASE_RENEWAL_SECONDS


def _place() -> str:
    """Containers may share a host name. A pid has one meaning only inside its namespace."""
    return f"{socket.gethostname()} {Path('/proc/self/ns/pid').stat().st_ino}"


def _has_died_here(lease: dict[str, Any]) -> bool:
    pid = lease.get("pid")
    return lease.get("place") == _place() and isinstance(pid, int) and not psutil.pid_exists(pid)


def _locked_by(lease: dict[str, Any]) -> Locked:
    host = str(lease.get("place", "")).partition(" ")[0]
    return Locked(f" on {host}" if host else "")
