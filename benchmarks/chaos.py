"""Trains under seeded random faults, on real raylets: `python -m benchmarks.chaos [SEED ...]`.

Each seed is one run, under a preset that it must really use. It passes if its curve and its last
weights are those of an undisturbed process. Seeds 10 to 19 have their nodes on separate hosts, in
network namespaces. To make those and to fill a disk, run it as root under `unshare --mount`.
Workers and drivers are forked from a process that has imported torch, so they start quickly.
"""

import argparse
import os
import shutil
import sys
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path

PHASES = ("start-up", "step", "save", "recovery")


def main() -> None:
    os.environ["OMP_NUM_THREADS"] = "1"  # OpenMP's threads do not survive a fork.
    # Each forked driver imports this module again, and must not load Ray before it has its address.
    from benchmarks.harness import print_table
    from tests.support import fork_server
    from tests.support.chaos import FAULTS, one_run

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", nargs="*", type=int, default=list(range(20)))
    parser.add_argument(
        "--faults", type=int, default=50, help="the faults in each run, not counting added nodes"
    )
    args = parser.parse_args()
    counts: Counter[tuple[str, str]] = Counter()
    failed = []
    with fork_server.serving():
        for seed in args.seeds:
            root, started = Path(tempfile.mkdtemp(prefix=f"chaos-{seed}-")), time.monotonic()
            try:
                outcome = one_run(root, seed, args.faults)
            except Exception:
                traceback.print_exc()
                print(f"Seed {seed} has failed. Its files are in {root}.", flush=True)
                failed.append(seed)
                continue
            shutil.rmtree(root)
            counts += outcome.faults
            print(
                f"Seed {seed} has the undisturbed curve. {outcome.steps_under_preset} of its "
                f"{outcome.steps} steps used {outcome.preset}. It took "
                f"{time.monotonic() - started:.0f} s.",
                flush=True,
            )
    rows = ([kind.replace("_", " "), *(counts[kind, phase] for phase in PHASES)] for kind in FAULTS)
    print_table("Faults in the runs that passed, by what the run was doing", ["", *PHASES], rows)
    sys.exit(f"These seeds have failed: {failed}" if failed else 0)


if __name__ == "__main__":
    main()
