"""Splitting the embedding, the head and the loss by vocabulary over a TP group.

No rank holds the whole logits. The parts need not be equal, so nothing is padded.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from strategies import IGNORED, collectives, hooks
from strategies.grid import Group
from strategies.layout import portion
from strategies.stage import Stage


def split_vocabulary(stage: Stage) -> None:
    group = stage.grid["tp"]
    embedding, head = stage.model.get_input_embeddings(), stage.model.get_output_embeddings()
    slots = [(embedding, "weight"), (head, "weight"), (head, "bias")]
    for weight in {stage.weights.get(*slot) for slot in slots}:  # a tied weight is cut once
        if weight:
            weight.keep("tp", 0, [portion(weight.shape[0], group.size, group.index)])
    if stage.is_first:
        _look_up_own_words(embedding, group)
    if stage.is_last:
        hooks.before(head, lambda hidden: collectives.fan_out(hidden, group))


def _look_up_own_words(embedding: Any, group: Group) -> None:
    own = portion(embedding.num_embeddings, group.size, group.index)
    padding = embedding.padding_idx
    embedding.padding_idx = padding - own.start if padding is not None and padding in own else None
    look_up = embedding.forward

    def forward(ids: Tensor) -> Tensor:
        foreign = (ids < own.start) | (ids >= own.stop)
        found = look_up((ids - own.start).masked_fill(foreign, 0))
        return collectives.add_up(found.masked_fill(foreign[..., None], 0), group)

    hooks.replace_forward(embedding, forward)


def whole_logits(logits: Tensor, group: Group, vocabulary: int) -> Tensor:
    """In fp32. Only a user's own loss needs them."""
    if group.size == 1:
        return logits.float()
    own = portion(vocabulary, group.size, group.index)
    return collectives.add_up(F.pad(logits.float(), (own.start, vocabulary - own.stop)), group)


def cross_entropy(logits: Tensor, labels: Tensor, group: Group, vocabulary: int) -> Tensor:
    """The sum over the target tokens, in fp32, from this rank's columns of the logits."""
    logits, labels = logits.flatten(0, -2).float(), labels.flatten()
    if group.size == 1:
        return F.cross_entropy(logits, labels, ignore_index=IGNORED, reduction="sum")
    start = portion(vocabulary, group.size, group.index).start
    return _SplitCrossEntropy.apply(logits, labels, start, group)


class _SplitCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor, start: int, group: Group) -> Tensor:
        counts = labels != IGNORED
        own = (labels >= start) & (labels < start + logits.shape[1])
        column = ((labels - start) * own)[:, None]
        mine = torch.stack([logits.logsumexp(1), logits.gather(1, column)[:, 0] * own])
        normalisers, targets = group.all_gather(mine[None]).unbind(1)
        normaliser = normalisers.logsumexp(0)
        ctx.save_for_backward(logits, normaliser, column, own, counts)
        return ((normaliser - targets.sum(0)) * counts).sum()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor, None, None, None]:
        logits, normaliser, column, own, counts = ctx.saved_tensors
        gradient = (logits - normaliser[:, None]).exp_()
        gradient.scatter_add_(1, column, -own[:, None].float())
        return gradient.mul_((counts * scale)[:, None]), None, None, None
