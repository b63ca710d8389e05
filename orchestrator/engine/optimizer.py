"""AdamW on a rank's own shards, its schedule, and fp16's loss scale."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim.adamw import adamw

from orchestrator.config.schema import OptimConfig
from orchestrator.state.boxes import MODEL, Box
from orchestrator.state.manifest import Progress
from strategies.offload import Store
from strategies.weights import Piece, Weight

STREAMED_NUMBERS = 2**22
"""Of offloaded state, updated at a time."""
FIRST_LOSS_SCALE = 2.0**16
STEPS_BEFORE_LARGER_SCALE = 2000


def own_tensor(weight: Weight) -> Tensor:
    parameter = weight.parameter if weight.master is None else weight.master
    return (parameter.to_local() if isinstance(parameter, DTensor) else parameter).detach()


def boxes_of(weight: Weight, prefix: str, tensor: Tensor) -> Iterator[tuple[Piece, Box]]:
    shape = weight.shape
    for piece in weight.pieces:
        data = piece.of(tensor) if shape else tensor[0]  # a scalar is kept as a vector
        yield piece, Box(prefix + weight.name, shape, piece.offset[: len(shape)], data)


class Shard:
    """This rank's part of one parameter: the fp32 master weight and Adam's moments."""

    def __init__(self, weight: Weight, store: Store) -> None:
        self.weight = weight
        self.parameter = weight.parameter
        self.master = own_tensor(weight)
        self.exp_avg, self.exp_avg_sq = (
            store.allocate(self.master.numel(), travels=False).view_as(self.master)
            for _ in range(2)
        )

    @property
    def gradient(self) -> Tensor | None:
        gradient = self.parameter.grad
        return gradient.to_local() if isinstance(gradient, DTensor) else self.weight.gradient

    def boxes(self, *, moments: bool) -> Iterator[tuple[Piece, Box]]:
        tensors = {MODEL: self.master}
        if moments:
            tensors |= {"exp_avg.": self.exp_avg, "exp_avg_sq.": self.exp_avg_sq}
        for prefix, tensor in tensors.items():
            yield from boxes_of(self.weight, prefix, tensor)


class AdamW:
    def __init__(self, shards: list[Shard], store: Store, optim: OptimConfig, *, offloaded: bool):
        self._shards, self._store, self._optim, self._offloaded = shards, store, optim, offloaded

    def update(self, lr: float, updates: int, divisor: float) -> None:
        """Adam's step number `updates + 1`, on the gradients divided by `divisor`."""
        for decays in (True, False):
            states = [
                [shard.master, gradient, shard.exp_avg, shard.exp_avg_sq]
                for shard in self._shards
                if (len(shard.weight.shape) > 1) == decays
                if (gradient := shard.gradient) is not None and gradient.numel()
            ]
            step = partial(self._step, lr, updates, divisor, self._optim.weight_decay * decays)
            if self._offloaded:
                for piece in (piece for state in states for piece in _in_pieces(state)):
                    step([piece])
                    self._store.release(*piece)
            elif states:
                step(states)

    def clear_gradients(self) -> None:
        """Offloaded ones keep their place in the store. The others make room for activations."""
        for shard in self._shards:
            if not self._offloaded:
                shard.parameter.grad = shard.weight.gradient = None
            elif (gradient := shard.gradient) is not None:
                for (piece,) in _in_pieces([gradient]):
                    self._store.release(piece.zero_())

    def _step(
        self, lr: float, updates: int, divisor: float, decay: float, states: list[list[Tensor]]
    ) -> None:
        masters, gradients, exp_avgs, exp_avg_sqs = map(list, zip(*states, strict=True))
        adamw(
            masters,
            gradients,
            exp_avgs,
            exp_avg_sqs,
            [],
            list(masters[0].new_full((len(masters),), updates)),
            fused=True,
            grad_scale=masters[0].new_full((), divisor),
            amsgrad=False,
            beta1=self._optim.betas[0],
            beta2=self._optim.betas[1],
            lr=lr,
            weight_decay=decay,
            eps=self._optim.eps,
            maximize=False,
        )


def _in_pieces(tensors: list[Tensor]) -> Iterator[list[Tensor]]:
    return map(list, zip(*(t.view(-1).split(STREAMED_NUMBERS) for t in tensors), strict=True))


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
