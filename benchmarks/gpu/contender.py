"""The process of one contender: it prepares on the CPU, waits for its turn, and trains."""

import os
from multiprocessing.connection import Connection
from pathlib import Path

import torch

from benchmarks.gpu.options import Options
from benchmarks.gpu.ours import Ours
from benchmarks.gpu.peers import Peer
from benchmarks.gpu.timer import Timer
from benchmarks.gpu.workloads import Workload


def compete(
    pipe: Connection, folder: Path, kind: str, workload: Workload, options: Options
) -> None:
    # Every contender gets the allocator's setting, which our workers and torchtitan both use.
    os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    device = torch.device("cpu") if options.rehearse else torch.device("cuda", 0)
    if options.rehearse:
        torch.set_num_threads(1)
        torch.compiler.set_stance(force_backend="aot_eager")
    contender = Ours(workload, folder) if kind == "ours" else Peer(kind, workload)
    pipe.recv()
    pipe.send({"device": "a CPU" if options.rehearse else torch.cuda.get_device_name(device)})
    contender.train(device, Timer(device, options.profile, pipe.send))
