"""The memory cap of a virtual GPU, and the memory that each technique saves."""

import mmap
import re
import resource
import signal
from itertools import pairwise
from pathlib import Path

import pytest
import torch

from orchestrator.engine.memory import memory_tracker_for
from orchestrator.engine.virtual_gpu import VirtualGpuTracker
from strategies import UserError
from strategies.parallel.offload import allocator_for
from tests.support.memory import peaks
from tests.support.reference import assert_same_curve
from tests.support.runs import Run, layout, random_rows, save_model

CPU = torch.device("cpu")


def test_live_storages_are_counted_once_and_offloaded_ones_not_at_all(tmp_path):
    tracker = VirtualGpuTracker(cap=10_000)
    offloaded = [allocator_for(kind, CPU, tmp_path).allocate(10**6) for kind in ("cpu", "disk")]
    tracker.adopt([resident := torch.zeros(1000)])
    with tracker.counting():
        view = resident[:10].add_(1)
        for tensor in offloaded:
            tensor[:1000].copy_(resident)
        assert tracker.take_peak() == 4000
        torch.ones(1000)
        assert (tracker.take_peak(), tracker.take_peak()) == (8000, 4000)
        with pytest.raises(torch.OutOfMemoryError, match="out of memory"):
            torch.ones(1501)
        resident.untyped_storage().resize_(0)
        torch.ones(2500)
        with pytest.raises(torch.OutOfMemoryError):
            resident.untyped_storage().resize_(10_004)
        del resident, view
    tracker.take_peak()
    assert tracker.take_peak() == 0


def test_without_a_cap_no_operation_is_intercepted():
    with memory_tracker_for(CPU, None).counting():
        assert torch._C._len_torch_dispatch_stack() == 0


def test_disk_offload_keeps_released_values_and_leaves_no_file(tmp_path):
    allocator = allocator_for("disk", CPU, tmp_path)
    tensor = allocator.allocate(100_000).copy_(torch.arange(100_000))
    allocator.release(tensor[5:])
    assert tensor.equal(torch.arange(100_000.0))
    assert list(tmp_path.iterdir()) == []


def test_disk_offload_frees_its_own_pages_and_leaves_other_memory_alone(tmp_path):
    def resident_kib(tensor):
        mappings = Path("/proc/self/smaps").read_text()
        return int(
            re.search(rf"^0*{tensor.data_ptr():x}-.*?^Rss: +(\d+)", mappings, re.M | re.S)[1]
        )

    allocator = allocator_for("disk", CPU, tmp_path)
    pages = mmap.mmap(-1, 2**16, flags=mmap.MAP_PRIVATE)  # The heap can give such a buffer too.
    buffer = torch.frombuffer(pages, dtype=torch.float32).fill_(7)
    mapped = allocator.allocate(2**14).fill_(7)
    assert buffer.data_ptr() % mmap.PAGESIZE == 0 and resident_kib(mapped) == 64
    allocator.release(buffer, mapped)
    assert resident_kib(mapped) == 0
    assert buffer.eq(7).all() and mapped.eq(7).all()


def test_each_zero_stage_and_offload_saves_memory_under_pp_and_tp(tmp_path):
    model = save_model(tmp_path / "m", hidden_size=64, intermediate_size=256, num_hidden_layers=12)
    settings = {"train.global_batch": 4, "data.seq_len": 2, "cluster.gpu_memory_gib": 1}
    run = Run.create(tmp_path, model, random_rows([2] * 4), settings)
    common = {"layers": 12, "dp": 2, "micro_batch": 1}
    stages = [layout(**common, pp=2, zero=zero) for zero in range(4)]
    found = peaks(run, *stages, layout(**common, pp=2, zero=3, offload="cpu"))
    assert all(less < 0.95 * more for more, less in pairwise(found)), found
    whole, sharded = peaks(run, *(layout(**common, tp=2, zero=zero) for zero in (1, 3)))
    assert sharded < 0.75 * whole


def test_cp_sp_and_recompute_save_activations_of_packed_documents(tmp_path):
    model = save_model(tmp_path / "m", "mistral", hidden_size=64, intermediate_size=128)
    settings = {"data.pack": True, "data.seq_len": 256, "train.global_batch": 2}
    run = Run.create(
        tmp_path, model, random_rows([128] * 4), settings | {"cluster.gpu_memory_gib": 1}
    )
    plain, cp, selective, full, tp, sp = peaks(
        run,
        *(layout(), layout(cp=2), layout(recompute="selective"), layout(recompute="full")),
        *(layout(tp=2), layout(tp=2, sequence_parallel=True)),
    )
    assert cp < 0.7 * plain and full < selective < 0.8 * plain and sp < 0.95 * tp


def test_a_model_past_the_cap_runs_out_of_memory_and_fits_with_offload(tmp_path):
    model = save_model(tmp_path / "m", hidden_size=256, intermediate_size=1024)
    settings = {"cluster.gpu_memory_gib": 0.04, "train.global_batch": 2}
    run = Run.create(tmp_path, model, random_rows([8, 8]), settings)
    with pytest.raises(torch.OutOfMemoryError):
        run.train(layout(), cpu=True)
    metrics = run.train(layout(zero=3, offload="cpu"), cpu=True)
    assert 0.01 < metrics[-1]["peak_memory_gib"] <= 0.04


def _limit_files(_grid):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))


def test_no_room_for_disk_offload_is_a_clear_error_that_loses_nothing(run, reference):
    on_disk = layout(zero=3, offload="disk")
    metrics = run.train(on_disk, until=1)
    with pytest.raises(UserError, match=r"Cannot offload to .*strategy\.offload_dir"):
        run.train(on_disk, before=_limit_files, cpu=True)
    assert_same_curve(metrics + run.train(on_disk), reference[0])
