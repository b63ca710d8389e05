"""These tests run the program that starts a job's driver again, with small programs as drivers."""

import subprocess
import sys
from pathlib import Path

import pytest

from orchestrator.commands import restart

KILLED, SEGFAULT = "kill -KILL $$", "ulimit -c 0; kill -SEGV $$"


@pytest.mark.parametrize(
    ("drivers", "status", "starts"),
    [
        ([KILLED, SEGFAULT, "exit 0"], 0, 3),
        ([KILLED] * 4, 137, 3),
        ([KILLED, "exit 1", "exit 0"], 1, 2),
        (["exit 143", "exit 0"], 143, 1),
        (["kill -TERM $$", "exit 0"], 143, 1),
        ([f"kill -TERM $PPID; {KILLED}", "exit 0"], 137, 1),
    ],
    ids=["killed", "limit", "failed", "stopped", "stopped early", "killed while the job stops"],
)
def test_only_a_driver_that_is_killed_is_started_again(tmp_path, drivers, status, starts):
    for number, script in enumerate(drivers, 1):
        (tmp_path / str(number)).write_text(script)
    driver = f"cd {tmp_path}; echo >> starts; . ./$(wc -l < starts)"
    command = [sys.executable, "-m", restart.__name__, "2", "sh", "-c", driver]
    assert subprocess.run(command, cwd=Path(__file__).parents[2], check=False).returncode == status
    assert len((tmp_path / "starts").read_text()) == starts
