"""CI fails on a skip that it does not expect."""

import subprocess
import sys
from pathlib import Path

import pytest

IN_A_TEST = "import pytest\ndef test_it(): pytest.skip({!r})"


@pytest.mark.parametrize(
    ("source", "options", "fails"),
    [
        (IN_A_TEST.format("needs chromium"), ["--no-skips"], True),
        ("import pytest\npytest.importorskip('not_installed')", ["--no-skips"], True),
        (IN_A_TEST.format("needs IPv6 loopback"), ["--no-skips"], False),
        (IN_A_TEST.format("needs chromium"), [], False),
    ],
)
def test_only_an_unexpected_skip_fails(tmp_path, source, options, fails):
    (tmp_path / "test_it.py").write_text(source)
    command = [sys.executable, "-m", "pytest", "-p", "tests.support.skips", *options]
    env = {"PYTHONPATH": str(Path(__file__).parents[2]), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert ("This skip was not expected" in done.stdout) == fails, done.stdout
    assert (done.returncode != 0) == fails
