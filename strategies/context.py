"""Context parallelism: each rank takes a slice of every sequence through the layers.

Attention alone needs the whole sequence. There the ranks trade tokens for heads, as in
DeepSpeed-Ulysses, and run the family's own attention with the model's own mask. So packed
documents, sliding windows and soft caps hold without a line about any of them.
"""

import copy
import math
import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only
from torch.utils.weak import WeakTensorKeyDictionary
from transformers import AttentionInterface

from strategies import collectives, hooks
from strategies.grid import Group
from strategies.kernels.attention import attention_forward
from strategies.stage import Stage

IMPLEMENTATION = "context_parallel"


def split_context(stage: Stage) -> None:
    """The model is given whole sequences, so that it makes their masks and positions itself."""
    group = stage.grid["cp"]
    additive = WeakTensorKeyDictionary()

    def for_this_rank(tensor: Tensor) -> Tensor:
        assert stage.batch
        if tensor.ndim == 4 and tensor.dtype == torch.bool:
            # Attention would convert the mask, and keep a copy as long as the sequence, per layer.
            if tensor not in additive:
                additive[tensor] = tensor.to(stage.dtype).log()
            return additive[tensor]
        if tensor.ndim in (2, 3) and tensor.shape[1] == stage.batch.ids.shape[1]:
            return own_context(tensor, group).clone()
        return tensor

    def pad(hidden: Tensor) -> Tensor:
        """The model may expect the length that it was given. The head drops the zeros again."""
        length = hidden.shape[1]
        return F.pad(hidden, (0, 0, group.index * length, (group.size - 1 - group.index) * length))

    for layer in stage.layers:
        layer.register_forward_pre_hook(
            lambda _, *arguments: tree_map_only(Tensor, for_this_rank, arguments), with_kwargs=True
        )
        for module in layer.modules():
            if hasattr(module, "config") and hasattr(module, "is_causal"):
                _reroute_attention(module, group)
    if stage.is_last:
        hooks.after(stage.layers[-1], pad)
        hooks.before(stage.model.get_output_embeddings(), lambda x: own_context(x, group))


def own_context(tensor: Tensor, group: Group) -> Tensor:
    return tensor.chunk(group.size, 1)[group.index]


def _reroute_attention(module: Any, group: Group) -> None:
    eager = getattr(sys.modules[type(module).__module__], "eager_attention_forward", None)
    attention = AttentionInterface().get_interface(module.config._attn_implementation, eager)
    module.context_parallel = group, attention
    module.config = copy.copy(module.config)
    module.config._attn_implementation_internal = IMPLEMENTATION


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
) -> tuple[Tensor, None]:
    """Takes [rows, heads, own tokens, width], and returns [rows, own tokens, heads, width]."""
    group, attention = module.context_parallel
    heads, kv_heads = query.shape[1], key.shape[1]
    # Too few KV heads are repeated, and heads that do not go round are made up with zeros.
    wanted = math.lcm(int(kv_heads), group.size)
    repeats = (wanted if heads % wanted == 0 else heads) // kv_heads
    if repeats > 1:
        key, value = (tensor.repeat_interleave(repeats, 1) for tensor in (key, value))
    if spare := -heads % group.size:
        query, key, value = (F.pad(t, (0, 0, 0, 0, 0, spare)) for t in (query, key, value))

    query, key, value = (_trade(tensor, group) for tensor in (query, key, value))
    if attention is not attention_forward:  # The others ask the module how heads are grouped.
        module = copy.copy(module)
        vars(module)["num_key_value_groups"] = query.shape[1] // key.shape[1]
    output = attention(module, query, key, value, *args, **kwargs)[0]
    return _trade(output, group)[:, :, :heads].contiguous(), None


def _trade(tensor: Tensor, group: Group) -> Tensor:
    """Shares dimension 1 out among the group, and joins their parts of dimension 2."""
    one_each = [1] * group.size
    parts = tensor.unflatten(1, (group.size, -1)).movedim(1, 0)
    return collectives.exchange(parts, group, one_each, one_each).movedim(0, 2).flatten(2, 3)


AttentionInterface.register(IMPLEMENTATION, _attend)
