"""Attention over packed documents, one document at a time.

A mask would take the square of the sequence in memory and in arithmetic, and rule flash attention
out. `transformers` makes none for an attention that it does not know.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from strategies import hooks
from strategies.batch import Documents
from strategies.errors import UserError

IMPLEMENTATION = "by_document"
ANY_LENGTH = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
"""cuDNN would build a plan for each new one."""


def attend_by_document(model: Any) -> None:
    if model.config._attn_implementation != "sdpa" or not model._supports_attention_backend:
        raise UserError("it has attention code of its own")
    model.config._attn_implementation = IMPLEMENTATION


def _attend(module: Any, *args: Any, documents: Documents | None = None, **kwargs: Any) -> Any:
    if documents is None:
        return sdpa_attention_forward(module, *args, **kwargs)
    return _each_apart(module, documents, *args, **kwargs), None


@hooks.uncompiled  # their lengths differ in every step
def _each_apart(
    module: Any,
    documents: Documents,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    """Takes [rows, heads, tokens, width], and returns [rows, tokens, heads, width]."""
    parts = (
        t.transpose(1, 2).flatten(0, 1)[None].split(documents.lengths, 1)
        for t in (query, key, value)
    )
    with sdpa_kernel(ANY_LENGTH):
        outputs = [
            sdpa_attention_forward(module, *(t.transpose(1, 2) for t in one), *args, **kwargs)[0]
            for one in zip(*parts, strict=True)
        ]
    return torch.cat(outputs, 1)[0].unflatten(0, (len(query), -1))


AttentionInterface.register(IMPLEMENTATION, _attend)
