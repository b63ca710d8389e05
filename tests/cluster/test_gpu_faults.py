"""A whole run whose ranks raise the errors of CUDA and NCCL in the middle of a step."""

import pytest

from orchestrator.cluster.embedded import EmbeddedCluster
from tests.support.drivers import curve, events


@pytest.fixture
def faults(tmp_path, monkeypatch):
    (folder := tmp_path / "faults").mkdir()
    monkeypatch.setenv("FAULTS", str(folder))
    return folder


@pytest.fixture
def cluster(faults):
    with EmbeddedCluster() as cluster:
        cluster.add_node(3)
        yield cluster


def test_gpu_errors_cost_a_recovery_and_a_bug_ends_the_run_saved(start, faults, undisturbed):
    def inject(name, text="once"):
        (temporary := faults.with_name("temporary")).write_text(text)
        temporary.rename(faults / name)

    def recovered(number):
        run.event("failure", number)
        run.step(len(curve(run.folder)) + 2)
        return {worker["pid"] for worker in run.trains_on(2)["workers"]}

    settings = "strategy=zero1", "elastic.max_gpus=2", "train.callbacks=tests.support.paced:Faulty"
    with start(*undisturbed.overrides, *settings) as run:
        first = {worker["pid"] for worker in run.trains_on(2)["workers"]}
        inject("cublas_oom.0")
        assert recovered(1) == first, "running out of memory keeps the processes"
        inject("nccl_oom.1")
        assert recovered(2) == first

        inject("ecc.0", "always")  # Ray assigns the lowest free GPU, so GPU 0 is used again.
        run.event("gpu_left_out")
        later = recovered(4)
        assert len(later & first) == 1, "only the faulty GPU's process is replaced"

        inject("assert.2", "alone")  # This follows the first assert, with no step between.
        inject("assert.1", "always")
        run.ends_with(1, may_say="Traceback")

    failures = events(run.folder, "failure")
    causes = [failure["cause"] for failure in failures]
    assert causes == ["out_of_memory"] * 2 + ["hardware"] * 3 + ["error"]
    assert "Last error: Cuda failure 2 'out of memory'" in failures[1]["detail"]
    assert all("GPU 0: CUDA error: uncorrectable ECC" in f["detail"] for f in failures[2:4])
    assert [event["gpu"] for event in events(run.folder, "gpu_left_out")] == ["0"]
    assert not events(run.folder, "node_left_out")
    assert {event["source"] for event in events(run.folder, "restore")} == {"memory"}
    assert "on another GPU too" in run.output and "in mid_step" in run.output

    (saved,) = events(run.folder, "checkpoint")
    assert saved["step"] >= events(run.folder, "restore")[-1]["step"] > 0
    assert f"Step {saved['step']} is saved." in run.output
    undisturbed.assert_same(run.folder)

    (replaced,) = first - later
    (log,) = (run.folder / "logs").glob(f"*-{replaced}-*.err")
    assert "AcceleratorError: CUDA error: uncorrectable ECC" in log.read_text()
