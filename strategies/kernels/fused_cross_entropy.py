"""This module replaces a model's head with `token_logprobs`, which runs on target tokens only."""

from typing import Any

import torch
from torch import Tensor, nn

from strategies import hooks
from strategies.kernels.failures import FAILURES
from strategies.kernels.logprobs import Head, summed_logprobs, token_logprobs
from strategies.kernels.options import LogitTransform
from strategies.layout import split_range
from strategies.stage import Stage, StageExit
from strategies.token_rows import trained_rows

TINY_LOGIT, HUGE_LOGIT = 2.0**-12, 2.0**24
"""A soft cap hardly changes the tiny logit, which reveals the scale. The huge one hits the cap."""


def find_logit_transform(model: Any) -> LogitTransform | None:
    """Returns the logits' scale and soft cap, or None if they get a bias or any other change."""
    head = model.get_output_embeddings()
    if type(head) is not nn.Linear or head.bias is not None:
        return None
    known = torch.linspace(-100, 100, 2 * head.out_features).view(1, 2, -1)
    known[0, 0, :2] = torch.tensor([TINY_LOGIT, HUGE_LOGIT])
    hooks.replace_forward(head, lambda _: known.clone())
    try:
        with torch.no_grad():
            logits = model(input_ids=torch.ones(1, 2, dtype=torch.long), use_cache=False).logits
    finally:
        del head.forward
    if logits.shape != known.shape:
        return None
    scale, highest = logits[0, 0, 0].item() / TINY_LOGIT, logits[0, 0, 1].item()
    softcap = highest if 0 < highest < scale * HUGE_LOGIT / 2 else None
    if softcap and abs(scale - 1) < 1e-6:  # Dividing by the cap has added a rounding error.
        scale = 1.0
    expected = softcap * torch.tanh(known * scale / softcap) if softcap else known * scale
    is_exact = torch.allclose(logits, expected, rtol=1e-5, atol=1e-6)
    return LogitTransform(scale, softcap) if is_exact else None


def fuse_loss(stage: Stage, transform: LogitTransform) -> None:
    """Makes the last stage return log-probabilities, with shape [rows, tokens], in place of logits.

    They are 0 where a token has no target. If the micro-batch has a `logprob_weight`, the stage may
    return only their sum, which takes one pass over the logits instead of two.
    """
    module, group = stage.model.get_output_embeddings(), stage.grid["tp"]
    first_id = split_range(stage.vocabulary, group.size, group.index).start
    # Under GPipe all forward passes come first, and each would hold a gradient of the head.
    one_pass = stage.grid.layout.pp_schedule != "gpipe"

    plain_forward = module.forward

    def forward(hidden: Tensor) -> Tensor:
        assert stage.batch and stage.batch.targets is not None
        (indices, labels), weight = stage.batch.targets, stage.batch.logprob_weight
        at_targets = hidden.flatten(0, -2).index_select(0, indices).to(module.weight.dtype)
        if stage.batch.wants_logits:  # The model then applies its own scale and soft cap.
            return plain_forward(at_targets[None])
        trains = torch.is_grad_enabled()
        compiled = trains and stage.kernels.compile and "compiled layers" not in FAILURES
        rows = trained_rows(module)
        head = Head(module.weight, stage.vocabulary, first_id, group, transform, compiled, rows)
        if trains and one_pass and weight is not None:
            raise StageExit(summed_logprobs(at_targets, head, labels, weight))
        logprobs = token_logprobs(at_targets, head, labels)
        flat = logprobs.new_zeros(hidden.shape[:-1].numel()).index_copy(0, indices, logprobs)
        raise StageExit(flat.view(len(stage.batch.ids), -1).clone())  # FSDP2 warns about a view.

    hooks.replace_forward(module, forward)
