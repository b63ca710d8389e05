"""Measures the accuracy of the planner's speed model, and the time that its search takes.

python -m benchmarks.planner_speed SWEEP.csv PUBLISHED.csv
"""

import time
from collections.abc import Iterator
from dataclasses import replace
from statistics import median
from typing import Any

import numpy as np

from benchmarks.fit import LARGEST_FITTED, data_arguments, fit
from benchmarks.harness import print_table
from benchmarks.measurements import Runs, published_runs, sweep_groups, sweep_runs
from orchestrator import load_config
from orchestrator.model.loading import find_config
from orchestrator.model.shape import shape_of
from orchestrator.planner.choose import choose
from orchestrator.planner.constants import FITTED, Constants
from orchestrator.planner.hardware import described_nodes
from orchestrator.planner.layouts import Array
from orchestrator.planner.shape import Workload

FOLDS = 5
Sweep = dict[tuple[str, int], Runs]
SEARCHES = [
    ("llama3_405b", 2048, 8192, "cluster.gpu=h100 cluster.nodes=2048"),
    ("llama3_405b", 2048, 8192, "cluster.gpu=h100 cluster.nodes=2048 cluster.network_gbps=100"),
    ("llama3_405b", 16, 1024, "cluster.gpu=h100 cluster.nodes=2048"),
    ("llama3_8b", 128, 4096, "cluster.gpu=a100_80"),
    ("llama3_8b", 16, 1024, "cluster.gpu=l4 cluster.nodes=2 cluster.gpus_per_node=4"),
    ("llama3_70b", 128, 4096, "cluster.gpu=h100"),
]


def _shares(runs: Runs, order: Array) -> list[float]:
    """Returns the share of the best measured speed that the first pick and the top three reach."""
    share = runs.seconds.min() / runs.seconds[order]
    return [share[0], share[:3].max()]


def picks(sweep: Sweep, published: list[Runs]) -> Iterator[list[Any]]:
    every = []
    for size in sorted({gpus for _, gpus in sweep}):
        without_size = fit([runs for (_, gpus), runs in sweep.items() if gpus != size], published)
        found = [
            _shares(runs, runs.ranking(FITTED))
            + _shares(runs, runs.ranking(without_size))
            + _shares(runs, _least_splitting(runs))
            for (_, gpus), runs in sweep.items()
            if gpus == size
        ]
        every += found
        yield [size, len(found), *(f"{mean:.3f}" for mean in np.mean(found, 0))]
    yield ["All", len(every), *(f"{mean:.3f}" for mean in np.mean(every, 0))]


def _least_splitting(runs: Runs) -> Array:
    """Ranks by a rule of thumb: the least model parallelism, then the largest micro-batch."""
    layouts = runs.layouts
    return np.lexsort((-layouts.micro_batch[0], layouts.pp[0], (layouts.tp * layouts.pp)[0]))


def _error(runs: Runs, constants: Constants) -> float:
    return float(runs.seconds[0] / runs.predicted(constants)[0] - 1)


def errors(sweep: Sweep, published: list[Runs]) -> Iterator[list[Any]]:
    def cross_validate(group_of: list[Any]) -> Array:
        """Returns each run's error under constants that were fitted without the run's group."""
        found = np.zeros(len(published))
        for group in set(group_of):
            rest = [runs for runs, label in zip(published, group_of, strict=True) if label != group]
            constants = fit(list(sweep.values()), rest)
            for row in np.flatnonzero(np.array(group_of) == group):
                found[row] = _error(published[row], constants)
        return found

    sources = np.array([runs.source.split("_t")[0] for runs in published])
    by_row = cross_validate((np.random.default_rng(0).permutation(len(published)) % FOLDS).tolist())
    by_source = cross_validate(sources.tolist())
    for source in [*dict.fromkeys(sources), "All"]:
        rows = (sources == source) | (source == "All")
        sizes = (f"{np.median(np.abs(found[rows])):.1%}" for found in (by_row, by_source))
        yield [source, rows.sum(), *sizes, f"{np.median(by_row[rows]):+.1%}"]


def searches() -> Iterator[list[Any]]:
    for model, rows, seq_len, cluster in SEARCHES:
        config = load_config([f"model={model}", *cluster.split()])
        shape = shape_of(find_config(config.model), masked=True)
        nodes, times = described_nodes(config.cluster), []
        for _ in range(5):
            work = Workload(replace(shape), rows, seq_len)  # A new shape avoids the caches.
            started = time.perf_counter()
            choose(work, nodes, config.strategy)
            times.append(time.perf_counter() - started)
        gpus = sum(node.gpus for node in nodes)
        where = f"{gpus:,} × {nodes[0].gpu}, {nodes[0].links}"
        yield [model, f"{rows:,} × {seq_len:,}", where, f"{median(times) * 1000:,.0f}"]


def main() -> None:
    parser = data_arguments(__doc__)
    parser.add_argument("--only", choices=["picks", "errors", "search"])
    args = parser.parse_args()
    groups, published = sweep_groups(args.sweep), published_runs(args.published)
    sweep = {key: sweep_runs(rows) for key, rows in groups.items() if key[1] <= LARGEST_FITTED}
    if args.only in (None, "search"):
        print_table("Time to choose", ["Model", "Step", "Cluster", "ms"], searches())
    if args.only in (None, "picks"):
        header = ["GPUs", "Groups"]
        for who in ("Shipped", "Size left out", "Least splitting"):
            header += [f"{who}: first", "of three"]
        print_table("Share of the best measured speed", header, picks(sweep, published))
    if args.only in (None, "errors"):
        header = ["Source", "Runs", "Runs left out", "Source left out", "Bias"]
        print_table("Median error of the predicted speed", header, errors(sweep, published))


if __name__ == "__main__":
    main()
