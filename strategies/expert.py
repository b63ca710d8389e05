"""Splitting a mixture of experts: whole experts over an EP group, and their columns over TP.

`transformers` gives most families one form of module for their experts. It holds them in 3-D
tensors, and takes tokens, the experts chosen for each, and the weights of those choices.
"""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from strategies import collectives, hooks, tensor
from strategies.layout import portion
from strategies.stage import Stage


def find_experts(parent: nn.Module) -> list[Any]:
    return [m for m in parent.modules() if hasattr(m, "has_gate") and hasattr(m, "num_experts")]


def split_experts(stage: Stage) -> None:
    layout = stage.grid.layout
    for experts in (experts for layer in stage.layers for experts in find_experts(layer)):
        if layout.ep > 1:
            _send_tokens_to_experts(stage, experts)
        # A bias or a norm after the last projection would act on partial sums.
        plain = experts.is_concatenated and not experts.has_bias and not [*experts.children()][1:]
        if layout.tp > 1 and plain:
            _split_columns(stage, experts)
        is_aligned = not any(size % 8 for p in experts.parameters() for size in p.shape[1:])
        is_grouped = stage.kernels.grouped_experts and is_aligned
        experts.config = copy.copy(experts.config)
        experts.config._experts_implementation_internal = "grouped_mm" if is_grouped else "eager"
        if stage.kernels.compile and (layout.ep > 1 or not is_grouped):
            # Both read token counts on the host, and their shapes change in every step.
            hooks.replace_forward(experts, hooks.uncompiled(experts.forward))


def _send_tokens_to_experts(stage: Stage, experts: Any) -> None:
    group, total, compute = stage.grid["ep"], experts.num_experts, experts.forward
    own = portion(total, group.size, group.index)
    for weight in stage.weights.under(experts):
        weight.keep("ep", 0, [own])
    experts.num_experts = len(own)

    def forward(hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        chosen = top_k_index.flatten()
        by_expert, one_each = chosen.argsort(stable=True), [1] * group.size
        # `bincount` would wait for the GPU. The sizes of the all-to-all are the one wait here.
        leaving = chosen.new_zeros(total).scatter_add_(0, chosen, torch.ones_like(chosen))
        leaving = leaving.view(group.size, -1)
        arriving = group.all_to_all(leaving, one_each, one_each)
        send, receive = torch.stack([leaving, arriving]).sum(2).tolist()
        tokens = hidden_states[by_expert // top_k_index.shape[1]]
        tokens = collectives.exchange(tokens, group, send, receive)

        wanted = torch.repeat_interleave(arriving.flatten(), output_size=len(tokens)) % len(own)
        # One token of zeros more, so that a rank which got none still joins the backward pass.
        tokens, wanted = F.pad(tokens, (0, 0, 0, 1)), F.pad(wanted, (0, 1))[:, None]
        results = compute(tokens, wanted, torch.ones_like(wanted, dtype=tokens.dtype))[:-1]

        results = collectives.exchange(results, group, receive, send)[by_expert.argsort()]
        weighted = results.unflatten(0, top_k_index.shape) * top_k_weights[..., None]
        return weighted.sum(1).to(hidden_states.dtype)

    hooks.replace_forward(experts, forward)


def _split_columns(stage: Stage, experts: Any) -> None:
    group, compute = stage.grid["tp"], experts.forward
    up = stage.weights.get(experts, "gate_up_proj" if experts.has_gate else "up_proj")
    down = stage.weights.get(experts, "down_proj")
    assert up and down
    outputs, inputs = (2, 1) if experts.is_transposed else (1, 2)
    width = down.shape[inputs]
    own = portion(width, group.size, group.index)
    starts = range(0, up.shape[outputs], width)  # of the gate and of the up projection
    up.keep("tp", outputs, [range(start + own.start, start + own.stop) for start in starts])
    down.keep("tp", inputs, [own])
    tensor.sum_gradients_under(stage, experts)

    def forward(hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        arguments = (tensor.fan_out(stage, t) for t in (hidden_states, top_k_index, top_k_weights))
        return tensor.add_up(stage, compute(*arguments))

    hooks.replace_forward(experts, forward)
