"""What a process does slowly the first time, done before other ranks wait for it."""

from typing import Any

import torch

from strategies.shrink import shallow
from strategies.skeleton import skeleton


def warm_up(config: Any, device: torch.device) -> None:
    import torch._dynamo  # FSDP2 and recompute import it in their first call

    if device.type == "cuda":
        torch.cuda.set_device(device)
    matrix = torch.ones(8, 8, device=device, requires_grad=True)
    (matrix @ matrix).sum().backward()
    if config:
        skeleton(shallow(config, 1))
