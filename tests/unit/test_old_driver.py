"""A driver that stood still while another took its folder's lease may write nothing more."""

import errno
import fcntl
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from orchestrator.common import lock
from orchestrator.record.folder import RunFolder
from orchestrator.record.logs import METRICS

OLD_DRIVER = """
import os, signal, sys
from orchestrator.common import lock
from orchestrator.config.values import build
from orchestrator.record.folder import RunFolder

lock.FolderLock._flock = lambda self: self.folder.mkdir(exist_ok=True)
lock.LEASE_RENEWAL_SECONDS = 0.2
with RunFolder.open(sys.argv[1]) as folder:
    folder.begin(build({}))
    folder.metrics({"step": 1})
    with folder._writing, next(iter(folder._claims._locks))._held._writing:
        os.kill(os.getpid(), signal.SIGSTOP)
    folder.metrics({"step": 2})
    folder.check_not_taken_over()
"""


@pytest.mark.parametrize("has_ended", [False, True])
def test_a_paused_driver_finds_that_its_lease_is_gone(tmp_path, monkeypatch, has_ended):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "no locks")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    monkeypatch.setattr(lock, "LEASE_RENEWAL_SECONDS", 0.2)
    command = [sys.executable, "-c", OLD_DRIVER, str(tmp_path / "run")]
    root = Path(__file__).parents[2]
    with subprocess.Popen(command, cwd=root, stderr=subprocess.PIPE, text=True) as old:
        try:
            assert os.WIFSTOPPED(os.waitpid(old.pid, os.WUNTRACED)[1])
            with RunFolder.open(str(tmp_path / "run")) as new:
                if not has_ended:
                    old.send_signal(signal.SIGCONT)
                    old.wait()
                    new.check_not_taken_over()
        finally:
            old.send_signal(signal.SIGCONT)
        assert "TakenOver: Another driver has taken the run in" in old.stderr.read()
    assert new.lines(METRICS) == [{"step": 1}]
