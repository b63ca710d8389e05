"""Runs the engine as on a machine that has neither Ray nor Hydra."""

import os
import sys
from pathlib import Path

BLOCKED = ("ray", "hydra", "omegaconf")


def block_imports():
    os.environ["BLOCKED_IMPORTS"] = " ".join(BLOCKED)  # the ranks read this
    sys.modules.update(dict.fromkeys(BLOCKED))


def run_engine_tests(options, plugins=()):
    """Returns pytest's exit status."""
    import pytest

    block_imports()
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # Hydra brings one
    return pytest.main([str(Path(__file__).parents[1] / "engine"), *options], list(plugins))
