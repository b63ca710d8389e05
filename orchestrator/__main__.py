import gc
import sys

from orchestrator.cli.main import main

if __name__ == "__main__":
    # Importing torch creates millions of long-lived objects, so frequent collections waste time.
    gc.set_threshold(100_000)
    sys.exit(main(sys.argv[1:]))
