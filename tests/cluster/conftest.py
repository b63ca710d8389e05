import pytest

from orchestrator.cluster.embedded import EmbeddedCluster
from tests.support import fork_server
from tests.support.drivers import Undisturbed, driver


@pytest.fixture(scope="session", autouse=True)
def forked_workers():
    with fork_server.serving():
        yield


@pytest.fixture
def undisturbed(tmp_path, llama):
    return Undisturbed.endless(tmp_path / "undisturbed", llama)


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
