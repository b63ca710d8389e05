"""These tests cover how CUDA and NCCL errors are classified, and how a worker is set up."""

import os
from unittest.mock import Mock

import pynvml
import pytest
import torch

from orchestrator import UserError, load_config
from orchestrator.cluster import ray_internals, runtime
from orchestrator.cluster.classify import classify
from orchestrator.cluster.connect import embedded_nodes
from orchestrator.cluster.nodes import gpus
from orchestrator.engine import environment, memory
from orchestrator.planner.hardware import GIB, Node, detected
from tests.support.cuda_errors import ERRORS

CAUSES = {
    "hardware": ("ecc", "nvlink", "launch", "cublas_failed", "nccl_unknown"),
    "hardware or a bug": ("assert", "address", "triton_assert"),
    "out_of_memory": (*(name for name in ERRORS if name.endswith("_oom")), "nccl_calloc"),
    "hang": ("nccl_peer",),
    "error": ("bug",),
}


@pytest.mark.parametrize("name", ERRORS)
def test_each_error_has_its_cause(name):
    failure = classify(ERRORS[name](), "Rank 1", "3")
    assert name in CAUSES[f"{failure.cause} or a bug" if failure.program_trace else failure.cause]
    assert failure.in_library == (failure.cause == "out_of_memory")
    assert failure.gpu == ("3" if failure.cause == "hardware" else None)
    if name.startswith("nccl"):
        assert failure.detail.endswith(f"Last error: {str(ERRORS[name]()).splitlines()[-1]}")


def test_errors_of_the_allocator_and_of_user_code_are_not_library_errors():
    failure = classify(torch.OutOfMemoryError("CUDA out of memory. Tried to allocate"), "Rank 0")
    assert (failure.cause, failure.in_library) == ("out_of_memory", False)
    assert classify(RuntimeError("my cache is out of memory"), "Rank 0").cause == "error"


@pytest.mark.parametrize("gib", [15, 22.5, 79.6])
def test_the_cache_leaves_headroom_and_still_holds_what_the_planner_allows(monkeypatch, gib):
    total, outside, cached = int(gib * GIB), GIB, GIB // 4
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (total - outside - cached, total))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: cached)
    fractions = []
    monkeypatch.setattr(
        torch.cuda, "set_per_process_memory_fraction", lambda share, _: fractions.append(share)
    )
    for cap in (None, 2):
        memory.memory_tracker_for(torch.device("cuda", 0), cap)
    assert [share * total for share in fractions] == pytest.approx([total - 2 * GIB, 2 * GIB])
    node = detected(Node("", "", 1), "a GPU", total, True, load_config().cluster)
    assert node.gpu_memory < fractions[0] * total


@pytest.fixture
def variables(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "environ", {"NCCL_CONF_FILE": str(tmp_path / "nccl.conf")})
    return os.environ


def configure():
    environment.use_interface_of("127.0.0.1")
    environment.configure_nccl()
    environment.configure_allocator()


def test_a_worker_gets_rays_interface_and_settings_that_allow_an_abort(variables):
    configure()
    assert (variables["GLOO_SOCKET_IFNAME"], variables["NCCL_SOCKET_IFNAME"]) == ("lo", "=lo")
    assert variables["NCCL_NVLS_ENABLE"] == "0"
    assert variables["PYTORCH_CUDA_ALLOC_CONF"] == "expandable_segments:True"
    variables["OMP_NUM_THREADS"] = "1"  # Ray sets this.
    assert [environment.cpu_threads(cores, 8) for cores in (96, 4)] == [12, 1]


def test_a_worker_on_a_real_gpu_gets_its_share_of_the_cores(variables, monkeypatch):
    assert 1 <= ray_internals.usable_cores() <= len(os.sched_getaffinity(0))
    monkeypatch.setattr(ray_internals, "usable_cores", lambda: 96)
    monkeypatch.setattr(gpus, "pynvml", Mock(nvmlDeviceGetCount=lambda: 8))
    monkeypatch.setattr(runtime, "_device_of", lambda _: torch.device("cpu"))
    monkeypatch.setattr(runtime, "warm_up", Mock())
    monkeypatch.setattr(torch, "set_num_threads", (threads := []).append)
    for virtual in (True, False):
        assert runtime.WorkerRuntime({}, {}, "0", Mock()).warm_up(virtual, None) is None
    assert threads == [12]


def test_the_users_settings_are_not_overridden(variables, tmp_path):
    (tmp_path / "nccl.conf").write_text("NCCL_DEBUG=WARN\nNCCL_SOCKET_IFNAME=ib0\n")
    variables |= {"NCCL_NVLS_ENABLE": "1", "PYTORCH_ALLOC_CONF": "", "OMP_NUM_THREADS": "3"}
    configure()
    assert variables["NCCL_NVLS_ENABLE"] == "1" and environment.cpu_threads(96, 8) == 3
    assert not variables.keys() & {"NCCL_SOCKET_IFNAME", "PYTORCH_CUDA_ALLOC_CONF"}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"vendor": "0x10de", "class": "0x030200"}, "NVIDIA GPU .PCI 0000:3b:00.0.*driver"),
        ({"vendor": "0x1002", "class": "0x120000"}, "AMD GPU .PCI 0000:3b:00.0"),
        ({"vendor": "0x1002", "class": "0x030000", "mem_info_vram_total": 24 * GIB}, "AMD GPU"),
        ({"vendor": "0x1002", "class": "0x030000", "mem_info_vram_total": GIB // 2}, None),
        ({"vendor": "0x10de", "class": "0x040300"}, None),  # This is audio.
    ],
)
def test_a_gpu_that_cannot_be_used_is_named(monkeypatch, tmp_path, files, message):
    def no_driver():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    monkeypatch.setattr(pynvml, "nvmlInit", no_driver)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(gpus, "PCI_DEVICES", tmp_path)
    (device := tmp_path / "0000:3b:00.0").mkdir()
    for name, value in files.items():
        (device / name).write_text(f"{value}\n")
    assert embedded_nodes(load_config(["cluster.device=cpu"]).cluster)[0].virtual
    if message:
        with pytest.raises(UserError, match=f"{message}.*cluster.device=cpu"):
            embedded_nodes(load_config().cluster)
    else:
        assert embedded_nodes(load_config().cluster)[0].virtual
