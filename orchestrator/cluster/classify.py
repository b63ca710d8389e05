"""This module turns the exception that a rank raised into a `Failure` with a cause.

Only torch's caching allocator raises `torch.OutOfMemoryError`. CUDA, cuBLAS, cuDNN, Triton and NCCL
report through `RuntimeError` or one of its subclasses, so their messages have to be read.
"""

import re
import socket
import time
import traceback
from functools import partial

import ray
import torch

from orchestrator.data.tokens.blocks import DamagedCache
from orchestrator.protocol.errors import GenerationCancelled, SnapshotDamaged, TrainingError
from orchestrator.protocol.worker import Failure
from orchestrator.state.manifest import CorruptCheckpoint
from strategies import UserError

CUDA_ERROR = re.compile(
    r"(CUDA (driver )?error|cuDNN error|Triton Error \[CUDA\]): |unhandled cuda error|Cuda failure "
)
OUT_OF_MEMORY = re.compile(r"out of memory|_ALLOC(ATION)?_FAILED|Failed to CUDA (c|m|host )alloc")
PROGRAM_ERROR = re.compile(
    r"device-side assert|illegal (memory access|instruction)|misaligned address"
    r"|invalid (configuration )?argument|too many resources|no kernel image"
    r"|_STATUS_(INVALID_VALUE|NOT_SUPPORTED|BAD_PARAM)"
)
"""A faulty GPU can cause these errors, but so can a wrong index or a wrong kernel."""
GLOO_ERROR = re.compile(r"\[[^\]]*gloo/|Gloo ")
"""gloo raises a bare `RuntimeError`, whose message begins with a location in gloo's source."""


def classify(error: Exception, who: str, gpu: str | None = None) -> Failure:
    """Describes `error`. `who` names the rank or the worker, and `gpu` is Ray's id of its GPU."""
    failure = partial(Failure, time=time.time())
    if isinstance(error, CorruptCheckpoint):
        detail = f"{who} cannot read {error.checkpoint}, and the driver can: {error.reason}."
        return failure("unreadable", detail, corruption=error)
    if isinstance(error, DamagedCache):
        detail = f"{error.problem} {who} on {socket.gethostname()} found that."
        return failure("damaged_tokens", detail, file=str(error.file))
    if isinstance(error, SnapshotDamaged):
        return failure("damaged_snapshot", f"{who} was to load a damaged snapshot.")
    if isinstance(error, UserError):
        return failure("bad_request", str(error))
    if isinstance(error, TrainingError):
        return failure("error", str(error))
    if isinstance(error, torch.OutOfMemoryError):
        return failure("out_of_memory", f"{who}: {error}")

    trace, summary = "".join(traceback.format_exception(error)), _summary(error)
    if _is_from_cuda(error):
        if OUT_OF_MEMORY.search(str(error)):
            return failure("out_of_memory", f"{who} ran out of memory: {summary}", in_library=True)
        where = "its GPU" if gpu is None else f"GPU {gpu}"
        detail = f"{who} had an error on {where}: {summary}"
        program_trace = trace if PROGRAM_ERROR.search(summary) else None
        return failure("hardware", detail, gpu=gpu, program_trace=program_trace)
    peer_errors = torch.distributed.DistError, ray.exceptions.RayError, GenerationCancelled
    if isinstance(error, peer_errors) or GLOO_ERROR.match(str(error)):
        return failure("hang", f"{who} lost contact with a peer: {summary}", in_collective=True)
    return failure("error", f"{who} failed.\n{trace}")


def _is_from_cuda(error: Exception) -> bool:
    if isinstance(error, torch.AcceleratorError):
        return True
    return isinstance(error, RuntimeError) and bool(CUDA_ERROR.search(str(error)))


def _summary(error: Exception) -> str:
    """Returns the message's first line and NCCL's last error, which has the real reason."""
    text = str(error).strip()
    first = text.partition("\n")[0] or type(error).__name__
    last = text.partition("\nLast error:")[2].strip().partition("\n")[0]
    return f"{first}. Last error: {last}" if last else first
