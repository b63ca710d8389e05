"""Replacing a model's head with the fused loss, so that only target tokens go through it."""

from typing import Any

import torch
from torch import Tensor, nn

from strategies import hooks
from strategies.kernels.logprobs import Head, summed_logprobs, token_logprobs
from strategies.kernels.options import LogitTransform
from strategies.layout import portion
from strategies.stage import Stage, Stop
from strategies.verify.failures import FAILURES

NEAR_ZERO, FAR_OUT = 2.0**-12, 2.0**24


def find_logit_transform(model: Any) -> LogitTransform | None:
    """Finds what the model does between its head and its logits, by giving it known outputs.

    Returns None unless the head is a product without a bias, followed at most by a scale and a
    soft cap.
    """
    head = model.get_output_embeddings()
    if type(head) is not nn.Linear or head.bias is not None:
        return None
    known = torch.linspace(-100, 100, 2 * head.out_features).view(1, 2, -1)
    known[0, 0, :2] = torch.tensor([NEAR_ZERO, FAR_OUT])
    hooks.replace_forward(head, lambda _: known.clone())
    try:
        with torch.no_grad():
            logits = model(input_ids=torch.ones(1, 2, dtype=torch.long), use_cache=False).logits
    finally:
        del head.forward
    if logits.shape != known.shape:
        return None
    scale, highest = logits[0, 0, 0].item() / NEAR_ZERO, logits[0, 0, 1].item()
    softcap = highest if 0 < highest < scale * FAR_OUT / 2 else None
    if softcap and abs(scale - 1) < 1e-6:  # The division by the cap has rounded it.
        scale = 1.0
    expected = softcap * torch.tanh(known * scale / softcap) if softcap else known * scale
    is_exact = torch.allclose(logits, expected, rtol=1e-5, atol=1e-6)
    return LogitTransform(scale, softcap) if is_exact else None


def fuse_loss(stage: Stage, transform: LogitTransform) -> None:
    """Afterwards the stage returns the sum of its targets' losses in place of logits."""
    module, group = stage.model.get_output_embeddings(), stage.grid["tp"]
    first_id = portion(stage.vocabulary, group.size, group.index).start
    # Under GPipe all forward passes come first, and each would hold a gradient of the head.
    one_pass = stage.grid.layout.pp_schedule != "gpipe"

    def forward(hidden: Tensor) -> None:
        assert stage.batch and stage.batch.targets is not None
        indices, labels = stage.batch.targets
        hidden = hidden.flatten(0, -2).index_select(0, indices).to(module.weight.dtype)
        trains = torch.is_grad_enabled()
        compiled = trains and stage.kernels.compile and "compiled layers" not in FAILURES
        head = Head(module.weight, stage.vocabulary, first_id, group, transform, compiled)
        if trains and one_pass:
            raise Stop(-summed_logprobs(hidden, head, labels, -stage.batch.scale))
        raise Stop(-token_logprobs(hidden, head, labels).sum())

    hooks.replace_forward(module, forward)
