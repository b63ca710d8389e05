"""Sequence parallelism: between blocks, each TP rank keeps only a slice of the sequence.

The blocks gather their input and scatter their output (`tensor.fan_out`, `tensor.add_up`). What
lies between them, norms and residuals, works token by token, and so needs no change.
"""

from strategies import collectives, hooks, tensor
from strategies.stage import Stage


def split_between_blocks(stage: Stage) -> None:
    group = stage.grid["tp"]
    if stage.is_first:
        hooks.before(stage.layers[0], lambda hidden: collectives.split(hidden, group, 1))
    if stage.is_last:
        hooks.after(stage.layers[-1], lambda hidden: collectives.gather(hidden, group, 1))
    for layer in stage.layers:  # whatever is whole now sees only some of the tokens
        tensor.sum_gradients_under(stage, layer)
