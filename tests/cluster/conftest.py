import pytest

from tests.support.runs import SETTINGS, Run, layout, random_rows

LONG = {
    "train.steps": 40,
    "train.global_batch": 7,
    "optim.schedule": "cosine",
    "checkpoint.every_steps": 4,
    "cluster.device": "cpu",
}


@pytest.fixture(scope="session")
def undisturbed(tmp_path_factory, llama):
    """A run's overrides, and its curve and weights in one process that nothing happens to."""
    run = Run.create(tmp_path_factory.mktemp("undisturbed"), llama, random_rows(), LONG)
    keys = ("step", "loss", "grad_norm", "lr", "tokens")
    metrics = [{key: line[key] for key in keys} for line in run.train(layout(), cpu=True)]
    values = SETTINGS | LONG | {"model.path": llama, "data.path": run.job.config.data.path}
    return [f"{key}={value}" for key, value in values.items()], metrics, run.weights()
