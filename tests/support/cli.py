"""This module has fixtures and checks for tests of the command line."""

import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

from orchestrator import load_config
from orchestrator.cli.main import main
from orchestrator.config.values import with_overrides
from orchestrator.record.folder import RunFolder


@pytest.fixture
def user_folder(tmp_path, monkeypatch):
    """Changes to a folder with an unrelated conf/ package, which must not hide the built-in one."""
    (tmp_path / "conf").mkdir()
    (tmp_path / "conf/__init__.py").touch()
    (tmp_path / "conf/config.yaml").write_text("unrelated: 1")
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def earlier_run(user_folder):
    """Makes ./run the folder of a run that has started."""
    resolved = {"train.precision": "fp32", "data.seq_len": 64}
    with RunFolder.open("run") as folder:
        folder.begin(with_overrides(_earlier_config(), resolved | {"run.dir": str(folder.path)}))


@cache
def _earlier_config():
    overrides = "strategy=dp_tp strategy.tp=4 train.steps=9 train.seed=3 train.max_minutes=1"
    return load_config([*overrides.split(), "optim.lr=0.5"])


def assert_rejected(overrides, message, capsys):
    """Asserts that training exits with status 2, prints `message` and creates no run folder."""
    assert main([*overrides.split(), "cluster.device=cpu"]) == 2
    assert message in capsys.readouterr().err
    assert not Path("runs").exists()


def assert_exits_without_importing_torch(argument, status):
    command = [sys.executable, "-X", "importtime", "-m", "orchestrator", argument]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == status
    assert "Traceback" not in done.stderr
    assert not [line for line in done.stderr.splitlines() if line.endswith(" torch")]
