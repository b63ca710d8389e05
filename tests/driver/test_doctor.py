"""These tests give `doctor` measurements that only real GPUs and adapters would produce."""

import ctypes
from dataclasses import replace

import pytest
import torch

from orchestrator import load_config
from orchestrator.cluster.diagnostic_pool import GpuWorker
from orchestrator.cluster.worker_pool import WorkerHandle
from orchestrator.commands.doctor.checkpoints import check_checkpoints
from orchestrator.commands.doctor.diagnosis import Check, Diagnosis
from orchestrator.commands.doctor.gpus import slow_speeds, wrong_results
from orchestrator.commands.doctor.infiniband import read_rdma_state
from orchestrator.commands.doctor.links import judge_adapters, judge_links, links_among
from orchestrator.commands.doctor.outliers import find_slow
from orchestrator.commands.doctor.view import View
from orchestrator.engine.selftest import self_test
from orchestrator.planner.hardware import described_nodes

CLUSTER = load_config(["cluster.gpu=h100", "cluster.nodes=5"]).cluster
NODES = [replace(node, host=f"host{node.id}") for node in described_nodes(CLUSTER)]
GPUS = [
    GpuWorker(NODES[0], str(n), WorkerHandle(NODES[0], None, None, pid=100 + n)) for n in range(4)
]


def test_a_gpu_is_slow_only_if_it_stays_so():
    def slow_among(*rounds):
        figures = (dict(enumerate(speeds)) for speeds in rounds)
        return find_slow(lambda: next(figures), lambda _: "h100", lambda _: 0.8)[1]

    assert slow_among(*[(10, 10, 7)] * 4) == {2: 10}
    assert slow_among((10, 10, 3), (10, 10, 3), (10, 10, 9)) == {}
    assert slow_among((10, 10, 3), (3, 3, 3)) == {}  # A load began during the first round.


def test_gpus_that_are_all_slow_are_found_by_the_catalogue():
    assert not list(slow_speeds({(gpu, "tensor"): 650e12 for gpu in GPUS}, {}))
    reasons = dict(slow_speeds({(gpu, "tensor"): 200e12 for gpu in GPUS}, {}))
    assert len(reasons) == 4
    assert "200 TFLOP/s, which is 20% of the catalogue's" in reasons[GPUS[0], "tensor"]


def test_an_error_in_the_last_bit_is_found_by_the_peers(monkeypatch):
    def one_bit_off(a, b):
        product = a.matmul(b)
        product.view(torch.int32)[3, 5] ^= 1
        return product

    healthy = self_test(torch.device("cpu"), bf16=True)
    monkeypatch.setattr(torch.Tensor, "__matmul__", one_bit_off)
    faulty = self_test(torch.device("cpu"), bf16=True)
    assert not healthy.errors and not faulty.errors
    found = wrong_results(dict.fromkeys(GPUS, healthy) | {GPUS[2]: faulty})
    assert list(found) == [GPUS[2]] and "matrix product is not bitwise equal" in found[GPUS[2]]


def link_problems(speed_of):
    speeds = {link: speed_of(link) for link in links_among(dict.fromkeys(NODES, 8))}
    slower_than = find_slow(lambda: speeds, lambda link: link.is_network, lambda _: 0.6)[1]
    judge_links(check := Check("links"), speeds, slower_than, CLUSTER)
    return check.problems


def healthy_speed(link):
    return 40e9 if link.is_network else 360e9


def test_a_node_with_a_slow_network_is_told_from_its_partners():
    assert not link_problems(healthy_speed)
    (problem,) = link_problems(
        lambda link: 5e9 if link.is_network and NODES[3] in link.nodes else healthy_speed(link)
    )
    assert problem.host == "host3" and "320 Gbit/s, and its peers 2,560" in problem.message


def test_missing_nvlink_and_a_missing_fast_network_are_found_without_a_healthy_peer():
    problems = link_problems(lambda link: healthy_speed(link) if link.is_network else 20e9)
    assert [problem.node for problem in problems] == [node.id for node in NODES]
    assert "nvidia-smi nvlink" in problems[0].remedy
    (problem,) = link_problems(lambda link: 0.3e9 if link.is_network else healthy_speed(link))
    assert "InfiniBand" in problem.message and "cluster.network_gbps" in problem.remedy


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (None, None),
        ("down", "no port is active"),
        ("disabled", "NCCL_IB_DISABLE=1 is set"),
        ("library", "libibverbs is not installed"),
        ("device", "/dev/infiniband has no devices"),
        ("idle", "traffic did not pass through them"),
    ],
)
def test_infiniband_that_nccl_does_not_use_is_named(tmp_path, monkeypatch, fault, reason):
    def load(_name):
        if fault == "library":
            raise OSError

    port = tmp_path / "sys/class/infiniband/mlx5_0/ports/1"
    (port / "counters").mkdir(parents=True)
    (port / "state").write_text("1: DOWN\n" if fault == "down" else "4: ACTIVE\n")
    (port / "link_layer").write_text("InfiniBand\n")
    (tmp_path / "dev/infiniband").mkdir(parents=True)
    if fault != "device":
        (tmp_path / "dev/infiniband/uverbs0").touch()
    monkeypatch.setenv("NCCL_IB_DISABLE", "1" if fault == "disabled" else "0")
    monkeypatch.setattr(ctypes, "CDLL", load)
    states = []
    for words in (1000, 1100 if fault == "idle" else 10**9):
        (port / "counters/port_xmit_data").write_text(f"{words}\n")
        states.append({NODES[0]: read_rdma_state(None, tmp_path)})

    speeds = dict.fromkeys(links_among(dict.fromkeys(NODES[:2], 1)), 40e9)
    judge_adapters(check := Check("links"), speeds, set(), *states)
    assert len(check.problems) == bool(fault)
    for problem in check.problems:
        assert "InfiniBand adapters of node 0 on host0 (mlx5_0)" in problem.message
        assert reason in problem.message


def test_the_terminal_gets_each_problem_and_their_remedy_once(capsys):
    problems = link_problems(lambda link: healthy_speed(link) if link.is_network else 20e9)
    View().conclude(Diagnosis({"links": Check("links", problems=problems)}, 50))
    printed = " ".join(capsys.readouterr().out.split())
    assert all(f"Problem {problem.message}" in printed for problem in problems)
    assert printed.count(f"Remedy {problems[0].remedy}") == 1
    assert "Found 5 problems" in printed


def test_a_checkpoint_folder_that_cannot_be_made_is_a_problem(tmp_path):
    (tmp_path / "file").touch()
    (problem,) = check_checkpoints(None, str(tmp_path / "file/run/checkpoints")).problems
    assert "The driver cannot write to" in problem.message and "Not a directory" in problem.message
