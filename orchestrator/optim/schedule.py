"""This module computes what changes from step to step: the learning rate and fp16's loss scale."""

import math
from dataclasses import replace

from orchestrator.config.schema import OptimConfig
from orchestrator.state.manifest import TrainState

INITIAL_LOSS_SCALE = 2.0**16
LOSS_SCALE_GROWTH_INTERVAL = 2000  # The scale doubles after this many steps with no overflow.


def learning_rate(optim: OptimConfig, step: int, steps: int) -> float:
    """Returns the learning rate of `step`, which counts from 1, in a run of `steps` steps.

    The decay reaches `min_lr` one step after the end, so the last step still changes the weights.
    """
    assert optim.lr != "auto"
    warmup = optim.warmup_length(steps)
    if step <= warmup:
        return optim.lr * step / warmup
    before_decay = warmup
    if optim.schedule == "wsd":
        decay = math.ceil(steps / 10) if optim.decay_steps is None else optim.decay_steps
        before_decay = max(steps - decay, warmup)
    if optim.schedule == "constant" or step <= before_decay:
        return optim.lr
    done = (step - 1 - before_decay) / (steps - before_decay)
    left = (1 + math.cos(math.pi * done)) / 2 if optim.schedule == "cosine" else 1 - done
    return optim.min_lr + (optim.lr - optim.min_lr) * left


def advance(state: TrainState, *, finite: bool, scaled: bool, updated: bool = True) -> TrainState:
    """Returns the state after one more step, whose gradient was `finite` or not.

    `scaled` says that the run uses a loss scale, as in fp16. An overflow then halves the scale.
    `updated` is false if a finite gradient was left out, as a spike.
    """
    after = replace(state, step=state.step + 1)
    if not finite and after.loss_scale > 1:
        return replace(after, loss_scale=after.loss_scale / 2, clean_steps=0)
    if not finite:
        return replace(after, bad_steps=after.bad_steps + 1, clean_steps=0)
    after = replace(after, updates=after.updates + updated, bad_steps=0)
    if scaled and after.clean_steps + 1 == LOSS_SCALE_GROWTH_INTERVAL:
        return replace(after, loss_scale=after.loss_scale * 2, clean_steps=0)
    return replace(after, clean_steps=after.clean_steps + 1)
