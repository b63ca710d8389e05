"""`plan`, the GPU catalogue and the shipped architectures."""

import json
import re
from dataclasses import replace

import pytest
from ray._private import ray_constants

from orchestrator import UserError, load_config, plan
from orchestrator.cli.main import main
from orchestrator.config.catalogue import Catalogue
from orchestrator.config.schema import ClusterConfig
from orchestrator.engine.model import find_config
from orchestrator.planner.hardware import Node, as_measured, as_told, detected
from strategies.skeleton import skeleton

GIB = 2**30
EIGHT_B = ["model=llama3_8b", "cluster.gpu=a100_80", "data.seq_len=4096", "train.global_batch=64"]


@pytest.mark.parametrize(
    ("name", "billions"),  # as on the models' cards
    [
        *[("llama3_1b", 1.24), ("llama3_3b", 3.21), ("llama3_8b", 8.03), ("llama3_70b", 70.55)],
        *[("llama3_405b", 405.85), ("mixtral_8x7b", 46.70), ("qwen3_8b", 8.19)],
    ],
)
def test_shipped_architectures_have_their_sizes(name, billions):
    model = skeleton(find_config(load_config([f"model={name}"]).model))
    assert sum(p.numel() for p in model.parameters()) / 1e9 == pytest.approx(billions, abs=0.006)


def test_plan_prints_its_parts_and_its_pins_give_the_same_plan(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["plan", *EIGHT_B, "cluster.nodes=2", "train.steps=1000"]) == 0
    text = capsys.readouterr().out
    topics = [line.split()[0] for line in text.splitlines() if not line.startswith(" ")]
    assert topics == [
        "Work",
        "Cluster",
        "Plan",
        "Why",
        "Nodes",
        "Kernels",
        "Memory",
        "Speed",
        "Next",
        "Pins",
    ]
    assert "1,000 steps in" in text and list(tmp_path.iterdir()) == []

    assert main(["plan", "--json", *EIGHT_B, "cluster.nodes=2"]) == 0
    found = json.loads(capsys.readouterr().out)
    memory = found["memory_gib"]
    assert found["fits"] and memory.pop("peak") == pytest.approx(sum(memory.values()))
    assert found["tokens_per_second"] * found["step_seconds"] == pytest.approx(64 * 4096)
    assert sorted(rank for node in found["nodes"] for rank in node["ranks"]) == list(range(16))
    again = plan(load_config([*EIGHT_B, "cluster.nodes=2", *text.split("Pins")[1].split()]))
    assert again.to_dict()["layout"] == found["layout"]


def test_with_every_degree_pinned_a_layout_is_estimated_even_if_it_does_not_fit(capsys):
    plain = [*EIGHT_B, "strategy=ddp", "strategy.offload=none"]
    found = plan(load_config([*plain, "strategy.dp=8"])).to_dict()
    assert not found["fits"] and found["memory_gib"]["peak"] > 18 * 8e9 / GIB
    assert main(["plan", *plain]) == 2
    assert "It would fit with strategy.zero=auto" in capsys.readouterr().err


def test_a_plan_says_when_snapshots_do_not_fit_rays_default_object_store(capsys):
    state = 12 * 8.03e9
    two_nodes = [*EIGHT_B, "cluster.nodes=2", "strategy=zero1"]
    found = plan(load_config(two_nodes))
    assert found.nodes[0].object_store == ray_constants.DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES
    figures = found.to_dict()
    assert figures["snapshots_problem"] is None
    assert figures["snapshots_gib"] == pytest.approx(2 * state / GIB, rel=1e-3)
    assert figures["staging_gib"] == pytest.approx(state / GIB, rel=1e-3)

    found = plan(load_config([*two_nodes, "cluster.host_memory_gib=500"]))
    share = ray_constants.DEFAULT_OBJECT_STORE_MEMORY_PROPORTION
    assert found.nodes[0].object_store == share * 500 * GIB
    assert found.to_dict()["snapshots_gib"] is None and not found.has_host_room
    assert main(["plan", *two_nodes, "cluster.host_memory_gib=500"]) == 0
    text = " ".join(capsys.readouterr().out.split())
    assert "179 GiB of a node's Ray object store, which has 150 GiB" in text
    advised = int(re.search(r"memory=(\d+)", found.snapshots_problem)[1])
    pool = found.estimate.pool
    pool = replace(pool, nodes=tuple(replace(n, object_store=advised) for n in pool.nodes))
    assert replace(found, estimate=replace(found.estimate, pool=pool)).has_host_room

    # The store's 179 GiB would fit in this host, but not beside the staging buffers.
    found = plan(load_config([*two_nodes, "cluster.host_memory_gib=250"]))
    assert "269 GiB of a node's host memory, and it has 250 GiB" in found.snapshots_problem


def test_a_run_that_cannot_fit_is_refused_before_any_cluster_starts(tmp_path, capsys):
    arguments = [f"run.dir={tmp_path}/run", "cluster.device=cpu", "cluster.gpu_memory_gib=0.0001"]
    assert main(arguments) == 2
    assert "Nothing fits" in capsys.readouterr().err and list(tmp_path.iterdir()) == []


def test_a_mixed_cluster_with_a_gpu_of_the_users_own(tmp_path):
    file = tmp_path / "gpus.yaml"
    text = "mine:\r\n  memory_gb: 80\r\n  tensor_tflops: 312\r\n  memory_gb_s: 2039\r\n"
    file.write_bytes(text.encode("utf-16"))
    groups = "cluster.groups=[{gpu: mine, gpus_per_node: 4}, {gpu: a100_80, nodes: 2}]"
    found = plan(load_config(["model=llama3_8b", groups, f"cluster.catalogue={file}"])).to_dict()
    assert sorted((node["gpu"], node["gpus"]) for node in found["nodes"]) == [
        *[("a100_80", 8)] * 2,
        ("mine", 4),
    ]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["cluster.gpu=H100"], r"Did you mean h100\?\nChoose from: t4, .*b200"),
        (["cluster.gpu=t4", "cluster.nvlink=true"], "t4 has no NVLink"),
        (["cluster.groups=[{gpu: t4, node: 2}]"], "unknown field node. Did you mean nodes"),
        (["cluster.groups=[{nodes: 2}]"], "needs gpu"),
        (["cluster.groups=[{gpu: t4}]", "cluster.nodes=2"], "Leave out"),
        (["cluster.gpu=t4", "cluster.nodes=1000000000"], "the limit is"),
        (["cluster.gpu=t4", "cluster.catalogue=/no/such.yaml"], "Cannot read the catalogue"),
    ],
)
def test_a_cluster_that_is_described_wrongly(overrides, message):
    with pytest.raises(UserError, match=message):
        plan(load_config(overrides))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "must map each GPU's name"),
        ("mine: [", "is not YAML"),
        ("mine: {memory_gb: 24}", "needs tensor_tflops and memory_gb_s"),
        ("mine: {memory_gb: 24 GB, tensor_tflops: 1, memory_gb_s: 1}", "memory_gb of mine in"),
    ],
)
def test_a_catalogue_that_is_written_wrongly(tmp_path, text, message):
    (tmp_path / "gpus.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        Catalogue(str(tmp_path / "gpus.yaml"))


def test_fp32_peaks_are_the_makers():
    peaks = [Catalogue()[name].fp32_tflops for name in ("t4", "a40", "rtx6000_ada")]
    assert peaks == pytest.approx([8.1, 37.4, 91.1], abs=0.05)


@pytest.mark.parametrize(
    ("product", "mib", "name"),
    [
        ("Tesla T4", 15_360, "t4"),
        ("NVIDIA A100-SXM4-40GB", 40_960, "a100_40"),
        ("NVIDIA A100-SXM4-80GB", 81_920, "a100_80"),
        ("NVIDIA H100 80GB HBM3", 81_559, "h100"),
        ("NVIDIA L4", 23_034, "l4"),
        ("NVIDIA H100 PCIe", 81_559, None),
        ("NVIDIA RTX A4000", 16_376, None),
        ("NVIDIA A100-SXM4-80GB MIG 1g.10gb", 9_728, None),
    ],
)
def test_gpus_are_recognised_by_the_drivers_name(product, mib, name):
    node = detected(Node("", "", 8), product, mib * 2**20, True, ClusterConfig())
    assert (node.gpu, node.known) == (name or product, bool(name))
    assert 0.7 < node.gpu_memory / (mib * 2**20) < 0.9


def test_what_is_told_outranks_what_is_measured_which_outranks_the_catalogue():
    found = {"tensor": 140e12, "pair": 40e9, "node": 5e9, "network": 1e9}
    known, unknown = (
        as_measured(detected(Node("", "", 8), product, 45 * GIB, True, ClusterConfig()), found)
        for product in ("NVIDIA A40", "Novel X1")
    )
    assert known.speeds.tensor == 149.7e12 and 140e12 < unknown.speeds.tensor < 280e12
    assert "NVLink in pairs" in unknown.links and unknown.links.count("(measured)") == 2
    told = as_told(known, ClusterConfig(nvlink=False, network_gbps=100))
    assert told.links == "PCIe at 32 GB/s, a network of 100 Gbit/s"
