"""A learning-rate search with Ray Tune: python examples/search.py [overrides]

Each trial is the driver of a run, and takes one GPU of the cluster at a time. With no RAY_ADDRESS
it starts a cluster of two virtual GPUs.
"""

import json
import sys
from pathlib import Path

from ray import tune

from orchestrator import load_config, train
from orchestrator.cluster.connect import connect

CLUSTER = ["cluster.nodes=1", "cluster.gpus_per_node=2"]
SETTINGS = ["elastic.max_gpus=1", "data.eval_fraction=0.05", "train.steps=40"]
FOLDER = Path("runs/search").resolve()


def trial(chosen: dict[str, float], overrides: list[str]) -> dict[str, float]:
    keys = [f"optim.lr={chosen['lr']}", f"run.dir={FOLDER / str(chosen['lr'])}"]
    result = train(load_config([*SETTINGS, *overrides, *keys]))
    last = (result.run_dir / "metrics.jsonl").read_text().splitlines()[-1]
    return {"eval_loss": json.loads(last)["eval_loss"]}


def main(overrides: list[str]) -> None:
    with connect(load_config([*CLUSTER, *overrides]).cluster):
        results = tune.Tuner(
            tune.with_parameters(trial, overrides=overrides),
            param_space={"lr": tune.grid_search([3e-4, 3e-3, 3e-2])},
            tune_config=tune.TuneConfig(metric="eval_loss", mode="min", max_concurrent_trials=2),
            run_config=tune.RunConfig(storage_path=str(FOLDER)),
        ).fit()
    print(f"The best is optim.lr={results.get_best_result().config['lr']}")


if __name__ == "__main__":
    main(sys.argv[1:])
