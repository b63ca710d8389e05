"""`python -m tests.engine`: the engine's tests, on GPUs if there are any, without Ray or Hydra."""

import sys

from tests.support.without_ray import run_engine_tests

if __name__ == "__main__":
    sys.exit(run_engine_tests(sys.argv[1:]))
