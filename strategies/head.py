"""The head and the loss as one operation, which never holds the whole logits.

Only target tokens go through it, a few at a time. Their gradients are made at once, while their
logits are at hand, so nothing is computed twice.
"""

from typing import Any

import torch
from torch import Tensor, nn

from strategies import hooks
from strategies.grid import Group
from strategies.layout import portion
from strategies.stage import Stage, Stop
from strategies.tuning import LOGITS_AT_ONCE, MOST_CHUNKS


def is_plain(model: Any, ids: Tensor) -> bool:
    """Whether the model's logits are just a product: with no bias, soft cap or scale."""
    head = model.get_output_embeddings()
    seen: list[Tensor] = []
    if type(head) is not nn.Linear or head.bias is not None:
        return False
    with head.register_forward_hook(lambda _m, _a, output: seen.append(output)), torch.no_grad():
        logits = model(input_ids=ids, use_cache=False).logits
    return len(seen) == 1 and logits is seen[0] and logits._version == 0


def fuse_loss(stage: Stage) -> None:
    """The stage then gives the sum of its targets' losses, in place of logits."""
    head, group = stage.model.get_output_embeddings(), stage.grid["tp"]
    first_word = portion(stage.vocabulary, group.size, group.index).start

    def forward(hidden: Tensor) -> None:
        assert stage.batch and stage.batch.targets is not None
        places, labels = stage.batch.targets
        chosen = hidden.flatten(0, -2).index_select(0, places).to(head.weight.dtype)
        count = min(
            len(labels) * stage.vocabulary // (group.size * LOGITS_AT_ONCE) + 1, MOST_CHUNKS
        )
        scale = stage.batch.scale if torch.is_grad_enabled() else None
        raise Stop(_Loss.apply(chosen, head.weight, labels - first_word, scale, group, count))

    hooks.replace_forward(head, forward)


class _Loss(torch.autograd.Function):
    """Its gradient is that of `scale` times the sum, which is what a step differentiates."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        labels: Tensor,
        scale: float | None,
        group: Group,
        count: int,
    ) -> Tensor:
        total = hidden.new_zeros((), dtype=torch.float32)
        of_hidden, of_weight = [], None
        for some, wanted in zip(hidden.chunk(count), labels.chunk(count), strict=True):
            loss, errors = _errors((some @ weight.T).float(), wanted, group)
            total += loss
            if scale is not None:
                errors = errors.mul_(scale).to(weight.dtype)
                of_hidden.append(errors @ weight)
                if ctx.needs_input_grad[1]:
                    of_weight = (
                        errors.T @ some if of_weight is None else of_weight.addmm_(errors.T, some)
                    )
            del errors
        ctx.gradients = [torch.cat(of_hidden), of_weight] if of_hidden else []
        return total

    @staticmethod
    def backward(ctx: Any, _scale: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, []
        return *gradients, None, None, None, None


def _errors(logits: Tensor, labels: Tensor, group: Group) -> tuple[Tensor, Tensor]:
    """The sum of the losses, and its gradient in the place of these, this rank's, logits."""
    own = (labels >= 0) & (labels < logits.shape[1])
    column = (labels * own)[:, None]
    target, highest = logits.gather(1, column)[:, 0] * own, logits.amax(1)
    odds = logits.sub_(highest[:, None]).exp_()
    normaliser = odds.sum(1).log_() + highest
    if group.size > 1:
        normalisers, targets = group.all_gather(torch.stack([normaliser, target])[None]).unbind(1)
        normaliser, target = normalisers.logsumexp(0), targets.sum(0)
    odds.mul_((highest - normaliser).exp()[:, None]).scatter_add_(1, column, -own[:, None].float())
    return (normaliser - target).sum(), odds
