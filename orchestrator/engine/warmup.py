"""A new worker runs its slow first-time set-up here, before other ranks have to wait for it."""

import torch

from orchestrator.engine.fallback import check_on_device
from orchestrator.model.loading import DTYPES
from orchestrator.protocol.spec import TrainSpec
from strategies.meta_model import meta_model
from strategies.torch_internals import load_compiler
from strategies.verify.tiny_models import shallow


def warm_up(spec: TrainSpec | None, device: torch.device) -> None:
    """Initialises the device and autograd. With a spec, it loads the model's code and kernels."""
    load_compiler()  # FSDP2 and recompute would import it in their first call.
    if device.type == "cuda":
        torch.cuda.set_device(device)
    matrix = torch.ones(8, 8, device=device, requires_grad=True)
    (matrix @ matrix).sum().backward()
    if not spec:
        return
    meta_model(shallow(spec.model, 1))
    # With `auto`, the first plan sets the precision, so this check waits until training starts.
    if (precision := spec.config.train.precision) != "auto":
        check_on_device(spec.kernels, device, DTYPES[precision])
