"""This module shards the embedding, the head and the logits over TP, in unpadded shards."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from strategies import IGNORE_INDEX, collectives, hooks, token_rows
from strategies.grid import Group
from strategies.layout import split_range
from strategies.stage import Stage


def apply_vocab_parallel(stage: Stage) -> None:
    group = stage.grid["tp"]
    embedding, head = stage.model.get_input_embeddings(), stage.model.get_output_embeddings()
    slots = [(embedding, "weight"), (head, "weight"), (head, "bias")]
    for weight in {stage.weights.get(*slot) for slot in slots}:  # A tied weight is sharded once.
        if weight:
            weight.shard("tp", 0, [split_range(weight.shape[0], group.size, group.index)])
    for module in (embedding, head):
        if rows := stage.weights.get(module, token_rows.ROWS):
            rows.replicate("tp", partial=True)
            vocabulary = stage.weights.at(module).shape[0]
            token_rows.restrict(module, split_range(vocabulary, group.size, group.index))
    if stage.is_first:
        _look_up_local_ids(embedding, group)
    if stage.is_last:
        hooks.before(head, lambda hidden: collectives.copy_to_tp_region(hidden, group))


def _look_up_local_ids(embedding: Any, group: Group) -> None:
    """Makes each rank embed the ids that it holds, give zeros for the others, and all-reduce."""
    local_ids = split_range(embedding.num_embeddings, group.size, group.index)
    padding = embedding.padding_idx
    holds_padding = padding is not None and padding in local_ids
    embedding.padding_idx = padding - local_ids.start if holds_padding else None
    look_up = embedding.forward

    def forward(ids: Tensor) -> Tensor:
        is_remote = (ids < local_ids.start) | (ids >= local_ids.stop)
        embedded = look_up((ids - local_ids.start).masked_fill(is_remote, 0))
        embedded = embedded.masked_fill(is_remote[..., None], 0)
        return collectives.reduce_from_tp_region(embedded, group)

    hooks.replace_forward(embedding, forward)


def gather_logits(logits: Tensor, group: Group, vocabulary: int) -> Tensor:
    """Returns the logits of the whole vocabulary in fp32. Only a custom loss needs them."""
    if group.size == 1:
        return logits.float()
    local_ids = split_range(vocabulary, group.size, group.index)
    padded = F.pad(logits.float(), (local_ids.start, vocabulary - local_ids.stop))
    return collectives.reduce_from_tp_region(padded, group)


def logprobs_from_logits(logits: Tensor, labels: Tensor, group: Group, vocabulary: int) -> Tensor:
    """Returns each label's log-probability in fp32, or 0 where it is ignored, shaped as `labels`.

    `logits` has this rank's part of the vocabulary as its last dimension. This is the plain version
    of `token_logprobs`, for any head. It is also that kernel's fallback, so they share no code.
    """
    logits, flat = logits.flatten(0, -2).float(), labels.flatten()
    if group.size == 1:
        logprobs = -F.cross_entropy(logits, flat, ignore_index=IGNORE_INDEX, reduction="none")
    else:
        first_id = split_range(vocabulary, group.size, group.index).start
        logprobs = _VocabParallelLogprobs.apply(logits, flat, first_id, group)
    return logprobs.view(labels.shape)


class _VocabParallelLogprobs(torch.autograd.Function):
    """The ranks exchange two numbers for each token: a log-sum-exp, and the label's logit."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor, first_id: int, group: Group) -> Tensor:
        is_target = labels != IGNORE_INDEX
        is_local = (labels >= first_id) & (labels < first_id + logits.shape[1])
        column = ((labels - first_id) * is_local)[:, None]
        local = torch.stack([logits.logsumexp(1), logits.gather(1, column)[:, 0] * is_local])
        all_lse, label_logits = group.all_gather(local[None]).unbind(1)
        lse = all_lse.logsumexp(0)
        ctx.save_for_backward(logits, lse, column, is_local, is_target)
        return (label_logits.sum(0) - lse) * is_target

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        logits, lse, column, is_local, is_target = ctx.saved_tensors
        errors = (logits - lse[:, None]).exp_()
        errors.scatter_add_(1, column, -is_local[:, None].float())
        return errors.mul_((-grad * is_target)[:, None]), None, None, None
