"""This module computes log-probabilities from hidden states, without holding all the logits.

The logits are computed for one chunk of tokens at a time, in the dtype of the head. Under
TP each rank has some rows of the head, and the ranks exchange two numbers for each token: the
log-sum-exp (`lse`) of their logits, and the logit of the label.
"""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from strategies.grid import Group
from strategies.kernels.failures import FAILURES, describe
from strategies.kernels.options import LOGITS_PER_CHUNK, MAX_CHUNKS, LogitTransform
from strategies.token_rows import TrainedRows
from strategies.torch_internals import compile_errors, mark_dynamic


@dataclass(frozen=True)
class Head:
    weight: Tensor  # The shape is [this rank's vocabulary ids, width].
    vocab_size: int
    first_id: int = 0
    group: Group | None = None  # All ranks of this TP group must pass the same states and labels.
    transform: LogitTransform = LogitTransform()
    compiled: bool = False
    rows: TrainedRows | None = None  # These take the place of some rows of a frozen `weight`.

    @property
    def trained(self) -> Tensor:
        """Returns the tensor that gets the head's gradient."""
        return self.rows.values if self.rows else self.weight

    def logits(self, hidden: Tensor) -> Tensor:
        logits = hidden @ self.weight.T
        if self.rows:
            logits[:, self.rows.ids] = hidden @ self.rows.values.T
        return logits


def token_logprobs(hidden: Tensor, head: Head, labels: Tensor) -> Tensor:
    """Returns [tokens] in fp32, from `hidden` of shape [tokens, width] and one label for each.

    The backward pass computes the logits again, so any function of the result has a gradient.
    Under TP the gradient of `hidden` is this rank's part, and the caller sums it.
    """
    return _TokenLogprobs.apply(hidden, head.trained, labels, head)


def summed_logprobs(hidden: Tensor, head: Head, labels: Tensor, expected_grad: float) -> Tensor:
    """Returns `token_logprobs(...).sum()`, and computes the logits only once.

    Every token has the same weight in a sum, so the forward pass can compute the gradients while it
    has the logits. It assumes that the sum's gradient will be `expected_grad`. The gradients
    then have their final scale from the start, and do not overflow or underflow in fp16. These
    results stay in memory until the backward pass, which rescales them to the actual gradient.
    """
    return _SummedLogprobs.apply(hidden, head.trained, labels, head, expected_grad)


class _TokenLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, _weight: Tensor, labels: Tensor, head: Head) -> Tensor:
        ctx.save_for_backward(hidden, labels)
        ctx.head = head
        return _in_chunks(hidden, head, labels, None)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, labels = ctx.saved_tensors
        return *_in_chunks(hidden, ctx.head, labels, grad.contiguous())[1:], None, None


class _SummedLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, _weight: Tensor, labels: Tensor, head: Head, expected_grad: float
    ) -> Tensor:
        grad = hidden.new_full(labels.shape, expected_grad, dtype=torch.float32)
        logprobs, *ctx.gradients = _in_chunks(hidden, head, labels, grad)
        ctx.expected_grad = expected_grad
        return logprobs.sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gradients, correction = ctx.gradients, grad / ctx.expected_grad
        del ctx.gradients  # Autograd can then use their memory for the parameter's gradient.
        return *(g if g is None else g.mul_(correction) for g in gradients), None, None, None


def _in_chunks(
    hidden: Tensor, head: Head, labels: Tensor, grad: Tensor | None
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Returns the log-probabilities and, given their `grad`, the gradients of hidden and weight."""
    ranks = head.group.size if head.group else 1
    count = min(len(labels) * head.vocab_size // (ranks * LOGITS_PER_CHUNK) + 1, MAX_CHUNKS)
    grads = [None] * count if grad is None else grad.tensor_split(count)
    columns = (labels - head.first_id).tensor_split(count)
    chunks = zip(hidden.tensor_split(count), columns, grads, strict=True)
    logprobs, d_hidden, d_weight = [], [], None
    for rows, chunk_columns, chunk_grad in chunks:
        # torch.compile would compile again for a chunk of 0 or 1 rows.
        passes = _fused_passes if head.compiled and len(rows) > 1 else _eager_passes
        chunk_logprobs, d_logits = passes(head.logits(rows), chunk_columns, chunk_grad, head)
        logprobs.append(chunk_logprobs)
        if d_logits is not None:
            if head.rows:
                d_trained = d_logits[:, head.rows.ids]
                d_frozen = d_logits.index_fill_(1, head.rows.ids, 0) @ head.weight
                d_hidden.append(d_frozen.addmm_(d_trained, head.rows.values))
                d_logits = d_trained
            else:
                d_hidden.append(d_logits @ head.weight)
            if head.trained.requires_grad and d_weight is None:
                d_weight = d_logits.T @ rows
            elif d_weight is not None:
                d_weight.addmm_(d_logits.T, rows)
        del d_logits
    return torch.cat(logprobs), torch.cat(d_hidden) if d_hidden else None, d_weight


def _fused_passes(
    logits: Tensor, columns: Tensor, grad: Tensor | None, head: Head
) -> tuple[Tensor, Tensor | None]:
    """Returns a chunk's log-probabilities. Given `grad`, it turns `logits` into their gradient."""
    lse, target = _compiled(_lse_and_label_logits)(logits, columns, head.transform)
    lse, target = _combine_over_tp(lse, target, head.group)
    if grad is None:
        return target - lse, None
    _compiled(_overwrite_with_gradient)(logits, columns, lse, grad, head.transform)
    return target - lse, logits


def _lse_and_label_logits(
    logits: Tensor, columns: Tensor, transform: LogitTransform
) -> tuple[Tensor, Tensor]:
    values = _transformed(logits, transform)
    return values.logsumexp(1), _label_logits(values, columns)


def _overwrite_with_gradient(
    logits: Tensor, columns: Tensor, lse: Tensor, grad: Tensor, transform: LogitTransform
) -> None:
    values = _transformed(logits, transform)
    is_label = torch.arange(logits.shape[1], device=logits.device) == columns[:, None]
    errors = is_label.float() - (values - lse[:, None]).exp()
    logits.copy_(errors * grad[:, None] * _slope(values, transform))


@cache
def _compiled(function: Any) -> Any:
    """Compiles a function for any number of rows. If compiling fails, it runs eagerly."""
    compiled = torch.compile(function, dynamic=False, fullgraph=True)

    def call(*arguments: Any) -> Any:
        if "compiled layers" not in FAILURES:
            *tensors, transform = arguments
            try:
                # Detached views hide from torch.compile which tensors are slices of larger ones.
                return compiled(*(mark_dynamic(tensor.detach()) for tensor in tensors), transform)
            except compile_errors() as error:
                FAILURES["compiled layers"] = describe(error)
        return function(*arguments)

    return call


def _eager_passes(
    logits: Tensor, columns: Tensor, grad: Tensor | None, head: Head
) -> tuple[Tensor, Tensor | None]:
    """Computes what `_fused_passes` does, in place on one copy of the logits in fp32."""
    dtype, values = logits.dtype, _transformed(logits, head.transform)
    del logits
    slope = _slope(values, head.transform)
    target, highest = _label_logits(values, columns), values.amax(1)
    errors = values.sub_(highest[:, None]).exp_()
    lse, target = _combine_over_tp(errors.sum(1).log_() + highest, target, head.group)
    if grad is None:
        return target - lse, None
    is_local, column = _local_columns(errors, columns)
    errors.mul_((-grad * (highest - lse).exp())[:, None])
    errors.scatter_add_(1, column, (grad * is_local)[:, None])
    if head.transform != LogitTransform():
        errors.mul_(slope)
    return target - lse, errors.to(dtype)


def _transformed(logits: Tensor, transform: LogitTransform) -> Tensor:
    scale, softcap = transform
    if softcap is not None:
        return (logits.float() * (scale / softcap)).tanh_().mul_(softcap)
    return logits.float() if scale == 1 else logits.float() * scale


def _slope(values: Tensor, transform: LogitTransform) -> Tensor | float:
    """Returns the derivative of `_transformed`, from its result."""
    scale, softcap = transform
    return scale if softcap is None else values.square().mul_(-scale / softcap**2).add_(scale)


def _local_columns(values: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
    """Returns which labels this rank holds, and each label's column, which is 0 for the others."""
    is_local = (columns >= 0) & (columns < values.shape[1])
    return is_local, (columns * is_local)[:, None]


def _label_logits(values: Tensor, columns: Tensor) -> Tensor:
    is_local, column = _local_columns(values, columns)
    return values.gather(1, column)[:, 0] * is_local


def _combine_over_tp(lse: Tensor, target: Tensor, group: Group | None) -> tuple[Tensor, Tensor]:
    if not group or group.size == 1:
        return lse, target
    all_lse, targets = group.all_gather(torch.stack([lse, target])[None]).unbind(1)
    return all_lse.logsumexp(0), targets.sum(0)
