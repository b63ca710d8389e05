"""This module implements sequence parallelism: between blocks, TP ranks split the sequence.

Each block all-gathers its input and reduce-scatters its output, in `tensor.enter_tp_region` and
`tensor.leave_tp_region`. The norms and residuals between blocks work per token, and need no change.
"""

from strategies import collectives, hooks
from strategies.parallel import tensor
from strategies.stage import Stage


def apply_sp(stage: Stage) -> None:
    group = stage.grid["tp"]
    if stage.is_first:
        hooks.before(stage.layers[0], lambda hidden: collectives.split(hidden, group, 1))
    if stage.is_last:
        hooks.after(stage.layers[-1], lambda hidden: collectives.gather(hidden, group, 1))
    # A replicated weight sees only this rank's tokens, so its gradient is partial.
    for layer in stage.layers:
        tensor.sum_gradients_under(stage, layer)
