"""What a process does slowly the first time, done before other ranks wait for it."""

import torch

from orchestrator.engine.fallback import check_on_device
from orchestrator.engine.job import Job
from orchestrator.engine.model import DTYPES
from strategies.shrink import shallow
from strategies.skeleton import skeleton


def warm_up(job: Job | None, device: torch.device) -> None:
    import torch._dynamo  # FSDP2 and recompute import it in their first call

    if device.type == "cuda":
        torch.cuda.set_device(device)
    matrix = torch.ones(8, 8, device=device, requires_grad=True)
    (matrix @ matrix).sum().backward()
    if not job:
        return
    skeleton(shallow(job.model, 1))
    # The first plan settles `auto`. The workers of that plan make their checks as it starts.
    if (precision := job.config.train.precision) != "auto":
        check_on_device(job.kernels, device, DTYPES[precision])
