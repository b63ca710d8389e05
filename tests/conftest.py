import gc
import os
import tempfile

import pytest

os.environ.setdefault("OMP_NUM_THREADS", "1")  # the cores go to the ranks
os.environ["HF_MODULES_CACHE"] = tempfile.mkdtemp(prefix="modules-")  # not the user's home
# Without keys, botocore would ask the cloud's metadata address for some.
os.environ |= {"AWS_EC2_METADATA_DISABLED": "true", "AWS_ENDPOINT_URL": "http://127.0.0.1:9"}
pytest.register_assert_rewrite("tests.support")
gc.disable()  # collecting the tests imports torch: millions of objects, and all of them stay


def pytest_collection_finish():
    gc.freeze()
    gc.enable()


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    from tests.support.runs import save_model

    return save_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def reference(llama):
    from tests.support.reference import single_process
    from tests.support.runs import random_rows

    return single_process(llama, random_rows())


@pytest.fixture
def run(tmp_path, llama):
    """The run that `reference` is the answer to."""
    from tests.support.runs import Run, random_rows

    return Run.create(tmp_path, llama, random_rows())


@pytest.fixture
def read(tmp_path):
    from tests.support.data import Reader

    return Reader(tmp_path)
