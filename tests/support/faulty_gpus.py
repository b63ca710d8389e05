"""Makes chosen virtual GPUs faulty, in the workers that import this module as they start.

The file that `PLANTED_FAULTS` names maps "NODE/GPU" to one of the faults below.
"""

import json
import os
import signal
import sys
from pathlib import Path

SLOWDOWN = 10


def slow(a, b):
    for _ in range(SLOWDOWN):
        product = a.matmul(b)
    return product


def wrong(a, b):
    product = a.matmul(b)
    product.view(-1)[77] += 1
    return product


def dead(a, b):
    os.kill(os.getpid(), signal.SIGKILL)


def _plant():
    import ray
    import torch
    import torch.nn.functional as F

    place = f"{ray.get_runtime_context().get_node_id()}/{ray.get_gpu_ids()[0]}"
    fault = json.loads(Path(os.environ["PLANTED_FAULTS"]).read_text()).get(place)
    if fault == "kernel":
        grouped_mm = F.grouped_mm
        F.grouped_mm = lambda *args, **options: 2 * grouped_mm(*args, **options)
    elif fault:
        product = globals()[fault]
        # The small matrix product in a worker's warm-up is left alone.
        torch.Tensor.__matmul__ = lambda a, b: product(a, b) if len(a) >= 256 else a.matmul(b)


class _WhenAWorkerWarmsUp:
    """This import hook plants the fault once the worker has imported torch and has a GPU."""

    def find_spec(self, name, *_):
        if name == "orchestrator.engine.warmup":
            _plant()


sys.meta_path.insert(0, _WhenAWorkerWarmsUp())
