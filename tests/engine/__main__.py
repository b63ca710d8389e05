"""`python -m tests.engine`: the engine's tests, on GPUs if there are any, without Ray or Hydra."""

import os
import sys
from pathlib import Path

import pytest

if __name__ == "__main__":
    os.environ["BLOCKED_IMPORTS"] = "ray hydra omegaconf"  # the ranks read this
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # Hydra brings one
    sys.modules.update(dict.fromkeys(os.environ["BLOCKED_IMPORTS"].split()))
    sys.exit(pytest.main([str(Path(__file__).parent), *sys.argv[1:]]))
