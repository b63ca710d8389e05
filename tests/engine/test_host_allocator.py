"""State in host memory is cut from regions of huge pages."""

import gc
import mmap
import weakref

import torch

from strategies.parallel import offload


def test_tensors_of_one_region_are_separate_and_free_it_together(monkeypatch):
    monkeypatch.setattr(offload, "REGION_BYTES", 2**20)
    regions, new_region = [], mmap.mmap

    def record(*args):
        regions.append(weakref.ref(region := new_region(*args)))
        return region

    monkeypatch.setattr(mmap, "mmap", record)
    allocator = offload.StateAllocator(torch.device("cpu"))
    counts = [70_001, 0, 70_003, 5, 70_005, 70_007, 400_000]
    tensors = [allocator.allocate(count) for count in counts]
    assert len(regions) == 3 and not any(tensor.any() for tensor in tensors)
    for number, tensor in enumerate(tensors):
        tensor += number
    for number, (tensor, count) in enumerate(zip(tensors, counts, strict=True)):
        assert tensor.equal(torch.full((count,), float(number)))
        assert tensor.untyped_storage().nbytes() == 4 * count, "the memory tracker counts storages"
    kept = tensors[2]
    del allocator, tensors, tensor
    gc.collect()
    assert [region() is not None for region in regions] == [True, False, False]
    assert kept.eq(2).all()
