"""These tests cover the GPU catalogue, and how the planner describes a node."""

import pytest

from orchestrator import UserError
from orchestrator.config.catalogue import Catalogue
from orchestrator.config.schema import ClusterConfig
from orchestrator.planner.hardware import GIB, Node, apply_overrides, apply_profile, detected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "must map each GPU's name"),
        ("mine: [", "is not YAML"),
        ("mine: {memory_gb: 24}", "needs tensor_tflops and memory_gb_s"),
        ("mine: {memory_gb: 24 GB, tensor_tflops: 1, memory_gb_s: 1}", "memory_gb of mine in"),
    ],
)
def test_an_invalid_catalogue_is_rejected(tmp_path, text, message):
    (tmp_path / "gpus.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        Catalogue(str(tmp_path / "gpus.yaml"))


def test_fp32_peaks_match_the_data_sheets():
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


def test_settings_override_measurements_which_override_the_catalogue():
    probed = {"tensor": 140e12, "pair": 40e9, "node": 5e9, "network": 1e9}
    known, unknown = (
        apply_profile(detected(Node("", "", 8), product, 45 * GIB, True, ClusterConfig()), probed)
        for product in ("NVIDIA A40", "Novel X1")
    )
    assert known.speeds.tensor == 149.7e12 and 140e12 < unknown.speeds.tensor < 280e12
    assert "NVLink in pairs" in unknown.links and unknown.links.count("(measured)") == 2
    overridden = apply_overrides(known, ClusterConfig(nvlink=False, network_gbps=100))
    assert overridden.links == "PCIe at 32 GB/s, a network of 100 Gbit/s"
