"""Fits the speed model's constants: `python -m benchmarks.fit SWEEP.csv PUBLISHED.csv`."""

import argparse
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

from benchmarks.measurements import Runs, published_runs, sweep_groups, sweep_runs
from orchestrator.planner.constants import FITTED, Constants
from orchestrator.planner.layouts import Array

LARGEST_FITTED = 128
"""Runs on more GPUs are left out, because other jobs slowed most 512-GPU runs several times."""
LIMITS = {
    "matmul_efficiency": (0.5, 1.0),
    "matmul_flops_per_byte": (200, 20_000),
    "attention_flops_per_byte": (30, 3_000),
    "hidden_accesses": (5, 200),
    "logit_bytes": (4, 100),
    "recompute_overhead": (0.2, 0.34),
    "launch_seconds": (2e-3, 1e-2),
    "collective_launch_seconds": (1e-5, 1e-3),
    "link_efficiency": (0.4, 1.0),
    "congestion": (0.02, 1.0),
    "hop_seconds": (1e-6, 3e-5),
    "node_seconds": (5e-6, 5e-4),
    "overlap": (0.3, 1.0),
    "pipeline_wait_seconds": (5e-5, 2e-2),
    "lockstep_seconds": (1e-4, 1e-2),
    "nic_scaling": (0.2, 1.0),
}
"""The physically plausible range of each constant. A fit always starts from the middle."""
NOISE = 0.1
"""The scale of the Cauchy loss: relative errors above this count less and less."""


def fit(sweep: Sequence[Runs], published: Sequence[Runs]) -> Constants:
    """Returns the constants that minimise a robust loss on the logarithm of the step time."""

    def constants(point: Array) -> Constants:
        return FITTED._replace(**dict(zip(LIMITS, np.exp(point).tolist(), strict=True)))

    def residuals(point: Array) -> Array:
        trial = constants(point)
        parts = [
            _cauchy_residual(np.log(runs.seconds / runs.predicted(trial))) for runs in published
        ]
        for runs in sweep:
            # Noise in the sweep only ever slows a run, so slower runs get less weight.
            weight = (runs.seconds.min() / runs.seconds) ** 1.5
            parts.append(weight * _cauchy_residual(np.log(runs.seconds / runs.predicted(trial))))
        return np.concatenate(parts)

    low, high = np.log(list(LIMITS.values())).T
    found = least_squares(residuals, (low + high) / 2, bounds=(low, high), ftol=1e-4, max_nfev=40)
    return constants(found.x)


def _cauchy_residual(error: Array) -> Array:
    """Returns the residual whose square is the Cauchy loss of the error."""
    return np.sign(error) * np.sqrt(np.log1p((error / NOISE) ** 2))


def data_arguments(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("sweep", type=Path, help="a CSV file of measured layouts")
    parser.add_argument("published", type=Path, help="a CSV file of published runs")
    return parser


def main() -> None:
    args = data_arguments(__doc__).parse_args()
    groups = sweep_groups(args.sweep)
    sweep = [sweep_runs(rows) for (_, gpus), rows in groups.items() if gpus <= LARGEST_FITTED]
    found = fit(sweep, published_runs(args.published))
    for name in LIMITS:
        print(f"{name} = {getattr(found, name):.3g}")


if __name__ == "__main__":
    main()
