"""This module provides variable-length attention on the CPU, where torch has no such kernel.

It loops over the documents inside one custom operator. `torch.compile` therefore sees a single
call, as it does on CUDA. Queries, keys and values have the shape [tokens, heads, width].
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from strategies.torch_internals import cpu_flash_attention, cpu_flash_attention_backward


@torch.library.custom_op("orchestrator::cpu_varlen_attention", mutates_args=())
def cpu_varlen_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    cu_seqlens: Tensor,
    scale: float,
    window: int | None,
    softcap: float | None,
) -> tuple[Tensor, Tensor]:
    """Returns the output, and the log-sum-exp of each query's scores as [tokens, heads]."""
    output, lse = _empty_results(query)
    documents = _split_documents(cu_seqlens, query, key, value, output, lse)
    for q, k, v, doc_output, doc_lse in documents:
        if softcap is None:
            mask = _window_mask(q, window)
            results = cpu_flash_attention(q, k, v, 0.0, True, attn_mask=mask, scale=scale)
        else:
            logits = _capped_logits(q, k, scale, window, softcap)[0]
            results = logits.softmax(-1) @ _repeat_kv(v, q), logits.logsumexp(-1)
        doc_output.copy_(results[0])
        doc_lse.copy_(results[1])
    if sinks is not None:  # A sink only adds to the softmax's denominator.
        output.mul_(torch.sigmoid(lse - sinks)[..., None])
        lse = lse.logaddexp(sinks.float())
    return output, lse


@torch.library.custom_op("orchestrator::cpu_varlen_attention_backward", mutates_args=())
def _backward_op(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    lse: Tensor,
    cu_seqlens: Tensor,
    scale: float,
    window: int | None,
    softcap: float | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the gradients. Sinks need no special case, as `output` and `lse` include them."""
    grads = _empty_gradients(grad, query, key, value)
    tensors = grad, query, key, value, output, lse, *grads
    for d_out, q, k, v, out, doc_lse, *doc_grads in _split_documents(cu_seqlens, *tensors):
        if softcap is None:
            mask = _window_mask(q, window)
            results = cpu_flash_attention_backward(
                d_out, q, k, v, out, doc_lse, 0.0, True, attn_mask=mask, scale=scale
            )
        else:
            logits, slope = _capped_logits(q, k, scale, window, softcap)
            probs, d_out = (logits - doc_lse[..., None]).exp(), d_out.float()
            d_probs = d_out @ _repeat_kv(v, q).mT
            d_scores = probs * (d_probs - (d_out * out).sum(-1, keepdim=True)) * slope
            d_key, d_value = (
                each_head.unflatten(1, (k.shape[1], -1)).sum(2)
                for each_head in (d_scores.mT @ q.float(), probs.mT @ d_out)
            )
            results = d_scores @ _repeat_kv(k, q), d_key, d_value
        for target, result in zip(doc_grads, results, strict=True):
            target.copy_(result)
    return grads


def _split_documents(cu_seqlens: Tensor, *tensors: Tensor) -> Iterator[list[Tensor]]:
    """Yields views of each document's part of the tensors, as [1, heads, tokens, ...]."""
    lengths = [stop - start for start, stop in pairwise(cu_seqlens.tolist())]
    parts = (tensor[None].transpose(1, 2).split(lengths, 2) for tensor in tensors)
    return map(list, zip(*parts, strict=True))


def _window_mask(query: Tensor, window: int | None) -> Tensor | None:
    """Returns what is added to the scores to hide the keys that lie before the window."""
    length = query.shape[2]
    if not window or length <= window:
        return None
    return query.new_full((length, length), -torch.inf).tril(-window)


def _capped_logits(
    query: Tensor, key: Tensor, scale: float, window: int | None, softcap: float
) -> tuple[Tensor, Tensor]:
    """Returns the masked logits, and their derivative with respect to the query-key product."""
    tanh = torch.tanh(query.float() @ _repeat_kv(key, query).mT * (scale / softcap))
    length = query.shape[2]
    is_visible = torch.ones(length, length, dtype=torch.bool).tril().triu(1 - (window or length))
    return torch.where(is_visible, tanh * softcap, -torch.inf), (1 - tanh**2) * scale


def _repeat_kv(tensor: Tensor, query: Tensor) -> Tensor:
    return tensor.float().repeat_interleave(query.shape[1] // tensor.shape[1], 1)


def _empty_results(query: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return query.new_empty(query.shape), query.new_empty(query.shape[:2], dtype=torch.float32)


def _empty_gradients(
    _grad: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: Any
) -> tuple[Tensor, Tensor, Tensor]:
    return query.new_empty(query.shape), key.new_empty(key.shape), value.new_empty(value.shape)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    query, key, value, sinks, cu_seqlens, *ctx.settings = inputs
    ctx.save_for_backward(sinks, query, key, value, *output, cu_seqlens)


def _backward(ctx: Any, grad: Tensor, _grad_of_lse: Tensor) -> tuple[Tensor | None, ...]:
    sinks, *qkv, output, lse, cu_seqlens = ctx.saved_tensors
    grads = _backward_op(grad.contiguous(), *qkv, output, lse, cu_seqlens, *ctx.settings)
    d_sinks = None
    if sinks is not None:
        d_sinks = -((sinks - lse).exp() * (grad.float() * output).sum(-1)).sum(0).to(sinks.dtype)
    return *grads, d_sinks, None, None, None, None


cpu_varlen_attention.register_fake(_empty_results)
_backward_op.register_fake(_empty_gradients)
cpu_varlen_attention.register_autograd(_backward, setup_context=_setup_context)
