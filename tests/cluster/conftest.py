import pytest

from orchestrator.cluster.embedded import EmbeddedCluster
from tests.support.drivers import Undisturbed, driver
from tests.support.runs import random_rows


@pytest.fixture
def undisturbed(tmp_path, llama):
    """A run with no end, whose batches span epochs. It stays short of amplifying its rounding."""
    settings = {"train.steps": 100_000, "train.global_batch": 7, "optim.lr": 5e-5}
    return Undisturbed(tmp_path / "undisturbed", llama, random_rows(), settings, paced=True)


@pytest.fixture
def cluster():
    """A head without GPUs. The test adds the nodes."""
    with EmbeddedCluster() as cluster:
        yield cluster


@pytest.fixture
def start(cluster, tmp_path):
    def start(*overrides, name="run", env=None, **options):
        env = cluster.environment | {"RAY_ADDRESS": cluster.address} | (env or {})
        return driver(tmp_path / name, *overrides, env=env, **options)

    return start
