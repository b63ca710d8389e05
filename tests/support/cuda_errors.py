"""The exceptions that torch raises for faults of CUDA and NCCL, with their real messages."""

import torch
from torch.distributed import DistBackendError


def cuda(text, name):
    return lambda: torch.AcceleratorError(
        f"CUDA error: {text}\n"
        f"Search for `{name}' in https://docs.nvidia.com/cuda/cuda-runtime-api/"
        "group__CUDART__TYPES.html for more information.\n"
        "CUDA kernel errors might be asynchronously reported at some other API call, so the "
        "stacktrace below might be incorrect.\n"
        "For debugging consider passing CUDA_LAUNCH_BLOCKING=1\n"
        "Compile with `TORCH_USE_CUDA_DSA` to enable device-side assertions.\n"
    )


def nccl(
    last,
    kind="unhandled cuda error (run with NCCL_DEBUG=INFO for details)",
    meaning="ncclUnhandledCudaError: Call to CUDA function failed.",
):
    return lambda: DistBackendError(
        "NCCL error in: /pytorch/torch/csrc/distributed/c10d/NCCLUtils.cpp:93, "
        f"{kind}, NCCL version 2.28.9\n{meaning}\nLast error:\n{last}"
    )


def plain(text):
    return lambda: RuntimeError(text)


ERRORS = {
    "ecc": cuda("uncorrectable ECC error encountered", "cudaErrorECCUncorrectable"),
    "nvlink": cuda(
        "Invalid access of peer GPU memory over nvlink or a hardware error", "cudaErrorContained"
    ),
    "launch": cuda("unspecified launch failure", "cudaErrorLaunchFailure"),
    "assert": cuda("device-side assert triggered", "cudaErrorAssert"),
    "address": cuda("an illegal memory access was encountered", "cudaErrorIllegalAddress"),
    "cuda_oom": cuda("out of memory", "cudaErrorMemoryAllocation"),
    "driver_oom": plain("CUDA driver error: out of memory"),
    "cublas_oom": plain(
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"
    ),
    "cublas_failed": plain(
        "CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasSgemm( handle, opa, opb, "
        "m, n, k, &alpha, a, lda, b, ldb, &beta, c, ldc)`"
    ),
    "cudnn_oom": plain("cuDNN error: CUDNN_STATUS_ALLOC_FAILED"),
    "triton_oom": plain("Triton Error [CUDA]: out of memory"),
    "triton_assert": plain("Triton Error [CUDA]: device-side assert triggered"),
    "nccl_oom": nccl("Cuda failure 2 'out of memory'"),
    "nccl_calloc": nccl("Failed to CUDA calloc 6291456 bytes"),
    "nccl_unknown": nccl("Cuda failure 999 'unknown error'"),
    "nccl_peer": nccl(
        "socketProgress: Connection closed by remote peer node2<51159>",
        "remote process exited or there was a network error",
        "ncclRemoteError: A call failed possibly due to a network error or a remote process "
        "exiting prematurely.",
    ),
    "bug": plain("The size of tensor a (3) must match the size of tensor b (4)"),
}
