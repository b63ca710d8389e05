"""This module checks a device's results against NumPy's, computed in float64 on the host."""

import hashlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 2e-2}
"""These are the largest errors allowed, as a share of the reference's largest value."""
BLOCK_BYTES = {"cuda": 2**28, "cpu": 2**22}
REPEATS = {"cuda": 50, "cpu": 3}
TESTED_SHARE_OF_MEMORY = 0.8
SCRATCH_BLOCKS = 3
"""Comparing a block with its pattern takes the memory of about this many more blocks."""


class SelfTest(NamedTuple):
    errors: list[str]
    digests: dict[str, str]
    """This has a hash of each operation's result. Healthy devices of one `platform` agree."""
    platform: str


def self_test(device: torch.device, *, bf16: bool) -> SelfTest:
    """Runs each operation several times on fixed inputs, and then tests the device's memory."""
    real = device.type == "cuda"
    errors, digests = [], {}
    for name, operation, expected in _operations(device, bf16):
        first = operation()
        found = first.cpu().double().numpy()
        digests[name] = hashlib.sha256(found.tobytes()).hexdigest()
        error = np.abs(found - expected).max() / np.abs(expected).max()
        if not error <= TOLERANCES[first.dtype]:  # This form catches a NaN too.
            errors.append(f"its {name} is off by {error:.2g} of the reference's largest value")
        elif not all(torch.equal(operation(), first) for _ in range(REPEATS[device.type])):
            errors.append(f"its {name} changes from one call to the next")
    if wrong := _wrong_words_in_memory(device):
        errors.append(f"{wrong:,} words of its memory did not keep what was written")
    platform = f"torch {torch.__version__}"
    if real:  # cuBLAS is bitwise reproducible only among GPUs with the same number of SMs.
        properties = torch.cuda.get_device_properties(device)
        platform += f", {properties.name}, {properties.multi_processor_count}"
    return SelfTest(errors, digests, platform)


def _operations(
    device: torch.device, bf16: bool
) -> Iterator[tuple[str, Callable[[], Tensor], Any]]:
    """Yields each operation's name, a function that runs it, and the expected result."""
    real = device.type == "cuda"
    side = 2048 if real else 256
    # The inputs are rounded to bf16, so that every dtype and TF32 represent them exactly.
    drawn = np.random.default_rng(0).standard_normal((2, side, side), dtype=np.float32)
    inputs = torch.from_numpy(drawn).bfloat16().float()
    a, b = inputs.double().numpy()
    left, right = inputs.to(device)

    dtypes = {"fp32": torch.float32}
    if real:
        dtypes |= {"bf16": torch.bfloat16} if bf16 else {"fp16": torch.float16}
    product = a @ b
    for name, dtype in dtypes.items():
        yield f"{name} matrix product", partial(_product, left, right, dtype), product
    yield "softmax", lambda: left.softmax(-1), np.exp(a) / np.exp(a).sum(-1, keepdims=True)
    yield "sum of squares", lambda: (right * right).sum(-1), (b * b).sum(-1)


def _product(left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
    return left.to(dtype) @ right.to(dtype)


def _wrong_words_in_memory(device: torch.device) -> int:
    """Fills most of a real GPU's free memory with a pattern and its inverse, and reads it back."""
    size, count = BLOCK_BYTES[device.type], 2
    if device.type == "cuda":
        usable = int(TESTED_SHARE_OF_MEMORY * torch.cuda.mem_get_info(device)[0])
        count = max(usable // size - SCRATCH_BLOCKS, 1)
    blocks = [torch.empty(size // 4, dtype=torch.int32, device=device) for _ in range(count)]
    wrong = 0
    for pattern in (0x55555555, ~0x55555555):
        for number, block in enumerate(blocks):
            block.fill_(pattern ^ number)
        wrong += sum(int((block != pattern ^ n).sum()) for n, block in enumerate(blocks))
    return wrong
