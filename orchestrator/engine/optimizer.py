"""AdamW on a rank's own shards, its schedule, and fp16's loss scale."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim.adamw import adamw

from orchestrator.config.schema import OptimConfig
from orchestrator.state.boxes import MODEL, Box
from orchestrator.state.shelf import Progress
from strategies.weights import Piece, Weight
from strategies.zero import Allocate

FIRST_LOSS_SCALE = 2.0**16
STEPS_BEFORE_LARGER_SCALE = 2000


class Shard:
    """This rank's part of one parameter: the fp32 master weight and Adam's moments."""

    def __init__(self, weight: Weight, allocate: Allocate) -> None:
        self.weight = weight
        self.parameter = cast(DTensor, weight.parameter)
        self.master = self.parameter.to_local().detach()
        self.exp_avg, self.exp_avg_sq = (
            allocate(self.master.numel()).view_as(self.master) for _ in range(2)
        )

    @property
    def gradient(self) -> Tensor | None:
        gradient = cast(DTensor | None, self.parameter.grad)
        return None if gradient is None else gradient.to_local()

    def boxes(self, *, moments: bool) -> Iterator[tuple[Piece, Box]]:
        tensors = {MODEL: self.master}
        if moments:
            tensors |= {"exp_avg.": self.exp_avg, "exp_avg_sq.": self.exp_avg_sq}
        name, shape = self.weight.name, self.weight.shape
        for prefix, tensor in tensors.items():
            for piece in self.weight.pieces:
                data = piece.of(tensor) if shape else tensor[0]  # a scalar is kept as a vector
                yield piece, Box(prefix + name, shape, piece.offset[: len(shape)], data)


def update(
    shards: Iterable[Shard], optim: OptimConfig, lr: float, updates: int, divisor: float
) -> None:
    """Adam's step number `updates + 1`, on the gradients divided by `divisor`."""
    trained = [(s, grad) for s in shards if (grad := s.gradient) is not None and grad.numel()]
    for decays in (True, False):
        if group := [(s, grad) for s, grad in trained if (len(s.weight.shape) > 1) == decays]:
            device = group[0][1].device
            adamw(
                [shard.master for shard, _ in group],
                [gradient for _, gradient in group],
                [shard.exp_avg for shard, _ in group],
                [shard.exp_avg_sq for shard, _ in group],
                [],
                list(torch.full((len(group),), float(updates), device=device)),
                fused=True,
                grad_scale=torch.full((), divisor, device=device),
                amsgrad=False,
                beta1=optim.betas[0],
                beta2=optim.betas[1],
                lr=lr,
                weight_decay=optim.weight_decay if decays else 0.0,
                eps=optim.eps,
                maximize=False,
            )


def learning_rate(optim: OptimConfig, step: int, steps: int) -> float:
    """Of step `step`, counted from 1. The last step is just short of `min_lr`, so it counts too."""
    assert optim.lr != "auto"
    if step <= optim.warmup_steps:
        return optim.lr * step / optim.warmup_steps
    if optim.schedule == "constant":
        return optim.lr
    done = (step - 1 - optim.warmup_steps) / (steps - optim.warmup_steps)
    left = 1 - done if optim.schedule == "linear" else (1 + math.cos(math.pi * done)) / 2
    return optim.min_lr + (optim.lr - optim.min_lr) * left


def advance(progress: Progress, *, finite: bool, scaled: bool) -> Progress:
    """After a step. An overflow halves fp16's loss scale, and a long calm doubles it."""
    after = replace(progress, step=progress.step + 1)
    if not finite and after.loss_scale > 1:
        return replace(after, loss_scale=after.loss_scale / 2, clean_steps=0)
    if not finite:
        return replace(after, bad_steps=after.bad_steps + 1, clean_steps=0)
    after = replace(after, updates=after.updates + 1, bad_steps=0)
    if scaled and after.clean_steps + 1 == STEPS_BEFORE_LARGER_SCALE:
        return replace(after, loss_scale=after.loss_scale * 2, clean_steps=0)
    return replace(after, clean_steps=after.clean_steps + 1)
