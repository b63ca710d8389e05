"""Trains under seeded random faults, on real raylets: `python -m benchmarks.chaos [SEED ...]`.

Each seed is one run, under a preset that it must really use. It passes if its curve and its last
weights are those of an undisturbed process. To fill a disk it must be able to mount a small one:
`unshare --map-root-user --mount python -m benchmarks.chaos`.
"""

import argparse
import tempfile
from collections import Counter
from pathlib import Path

from benchmarks.harness import print_table
from tests.support.chaos import WEIGHTS, one_run

PHASES = ("start-up", "step", "save", "recovery")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", nargs="*", type=int, default=list(range(10)))
    parser.add_argument(
        "--faults", type=int, default=20, help="the faults in each run, not counting added nodes"
    )
    args = parser.parse_args()
    counts: Counter[tuple[str, str]] = Counter()
    for seed in args.seeds:
        with tempfile.TemporaryDirectory() as root:
            outcome = one_run(Path(root), seed, args.faults)
        counts += outcome.faults
        print(
            f"Seed {seed} has the undisturbed curve. {outcome.steps_under_preset} of its "
            f"{outcome.steps} steps used {outcome.preset}.",
            flush=True,
        )
    rows = (
        [kind.replace("_", " "), *(counts[kind, phase] for phase in PHASES)] for kind in WEIGHTS
    )
    print_table("Faults, by what the run was doing", ["", *PHASES], rows)


if __name__ == "__main__":
    main()
