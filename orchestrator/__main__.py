import gc
import sys

from orchestrator.cli.main import main

if __name__ == "__main__":
    gc.set_threshold(100_000)  # importing torch makes millions of objects, and all of them stay
    sys.exit(main(sys.argv[1:]))
