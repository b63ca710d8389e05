"""These tests run `doctor` on real raylets, with healthy workers and with faulty ones."""

import json
import logging

import psutil
import pytest
from moto.server import ThreadedMotoServer

from orchestrator.cli.main import main
from orchestrator.cluster import ray_internals
from orchestrator.cluster.embedded import EmbeddedCluster
from orchestrator.common.storage import as_path
from tests.support.drivers import attached, driver, is_alive, wait_until


def test_the_embedded_cluster_passes_and_nothing_is_left(tmp_path):
    sizes = ["cluster.device=cpu", "cluster.nodes=2", "cluster.gpus_per_node=1"]
    with driver(tmp_path / "run", *sizes, command="doctor") as doctor:
        doctor.until(lambda: "Cluster " in doctor.output, "the workers were there")
        processes = doctor.descendants()
        doctor.ends_with(0)
    lines = [" ".join(line.split()) for line in doctor.output.splitlines()]
    for title in ("Cluster", "GPUs", "Object store", "Checkpoints", "Links", "Recovery", "Kernels"):
        assert any(line.startswith(f"{title} ok ") for line in lines), doctor.output
    assert lines[-1].startswith("All checks passed")
    assert [path.suffix for path in tmp_path.iterdir()] == [".log"]
    wait_until(lambda: not any(map(is_alive, processes)), "the cluster's processes to end")


@pytest.fixture
def bucket(monkeypatch):
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    (server := ThreadedMotoServer("127.0.0.1", 0, verbose=False)).start()
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.get_host_and_port()[1]}")
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "test")
    (bucket := as_path("s3://doctor")).fs.mkdirs("doctor", exist_ok=True)
    yield bucket
    server.stop()


def test_each_planted_fault_is_named_and_the_rest_is_checked(tmp_path, monkeypatch, capsys, bucket):
    monkeypatch.setenv("IMPORT_IN_WORKERS", "tests.support.faulty_gpus")
    monkeypatch.setenv("PLANTED_FAULTS", str(faults := tmp_path / "faults.json"))
    keys = ["cluster.device=cpu", "run.dir=s3://doctor/run", "cluster.network_gbps=100000"]
    with EmbeddedCluster() as cluster:
        first, second = cluster.add_node(2), cluster.add_node(2)
        planted = {(first, "0"): "slow", (first, "1"): "wrong"}
        planted |= {(second, "0"): "dead", (second, "1"): "kernel"}
        faults.write_text(json.dumps({"/".join(gpu): fault for gpu, fault in planted.items()}))
        with attached(cluster):
            status = main(["doctor", "--json", *keys])
            found = json.loads(capsys.readouterr().out)
            checks = found["checks"]
            assert checks["cluster"]["status"] == "ok", found["problems"]
            pids = [row["pid"] for row in checks["gpus"]["measurements"]]
            wait_until(lambda: not any(map(psutil.pid_exists, pids)), "the workers to end")
            wait_until(lambda: sum(ray_internals.free_gpus().values()) == 4, "free GPUs")

    assert status == 1 and not found["ok"]
    results = {(row["node"], row["gpu"]): row["result"] for row in checks["gpus"]["measurements"]}
    assert results == planted | {(second, "0"): "failed", (second, "1"): "ok"}
    expected = {
        ("gpus", first, "0"): "is slow: it multiplies matrices at",
        ("gpus", first, "1"): "computes wrongly: its fp32 matrix product is off",
        ("gpus", second, "0"): "it was killed, or it crashed",
        ("kernels", second, None): '"grouped experts" fails',
        ("links", None, None): "InfiniBand, RoCE or EFA may be missing",
    }
    assert len(found["problems"]) == len(expected), found["problems"]
    for problem in found["problems"]:
        assert expected[problem["check"], problem["node"], problem["gpu"]] in problem["message"]

    assert [row["result"] for row in checks["links"]["measurements"]] == ["ok", "slow"]
    assert "over 3 ranks was aborted" in checks["recovery"]["summary"]
    for name in ("object_store", "checkpoints"):
        assert [row["result"] for row in checks[name]["measurements"]] == ["ok", "ok"]
    assert "s3://doctor/run/checkpoints" in checks["checkpoints"]["summary"]
    assert not bucket.fs.find("doctor")
