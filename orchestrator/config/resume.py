"""What carries over when a run is resumed, and what may not change."""

from collections.abc import Collection
from typing import Any

from orchestrator.config.places import outside_its_package
from orchestrator.config.schema import Config
from orchestrator.config.values import KEYS, build, changed, show, to_values
from strategies import UserError

SAVED_CONFIG = "config.yaml"
RUN_MARKER = "run.json"

FIXED = (
    *("model.path", "model.name", "model.architecture", "model.factory"),
    *("model.tokenizer", "model.revision", "checkpoint.load"),
    *("lora.rank", "lora.alpha", "lora.dropout", "lora.targets"),
    *("data.path", "data.text_field", "data.seq_len", "data.pack"),
    *("data.weights", "data.encoding", "data.eval_fraction"),
    *("train.seed", "train.global_batch", "train.precision", "train.loss"),
)
# Setting one key of such a set drops what the earlier run had for the others.
TOGETHER = (
    {"train.steps", "train.epochs"},
    {"model.name", "model.path", "model.factory"},
    {"cluster.address", "cluster.nodes"},
)
LIKE_NODES = {"cluster.gpu", "cluster.nodes", "cluster.gpus_per_node"}
"""These and `cluster.groups` are two ways to describe a cluster."""


def carry_over(saved: Config, new: Config, named: Collection[str]) -> Config:
    """`saved`, with the keys and presets that the user has `named` taken from `new`."""
    taken = {key for key in KEYS if key in named or key.split(".")[0] in named}
    if "cluster.groups" in taken:
        taken |= LIKE_NODES
    elif taken & LIKE_NODES:
        taken.add("cluster.groups")
    for keys in TOGETHER:
        if taken & keys:
            taken |= keys
    # These belong to the command, and not to the run.
    taken |= {"run.dir", "train.max_minutes", "train.profile_steps"}
    values = to_values(new)
    return continuing(saved, changed(saved, {key: values[key] for key in taken}))


def continuing(saved: Config, new: Config) -> Config:
    """`new`, with what the run settled for `auto` at its start. Refuses a change of the run."""
    before, values = to_values(saved), to_values(new)
    for key in (*FIXED, "optim.lr"):
        if values[key] == "auto":
            values[key] = before[key]
    for key in FIXED:
        old, wanted = before[key], values[key]
        if _anywhere(old) != _anywhere(wanted):
            if isinstance(old, dict) and isinstance(wanted, dict):  # name only what differs
                name = next(name for name in old | wanted if old.get(name) != wanted.get(name))
                key, old, wanted = f"{key}.{name}", old.get(name), wanted.get(name)
            raise UserError(
                f"{key} cannot change when a run is resumed: {new.run.dir} has "
                f"{show(old)}, and this asks for {show(wanted)}. "
                "Leave it as it was, or start a new run in another run.dir."
            )
    return build(values)


def _anywhere(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_anywhere, value))
    return outside_its_package(value) if isinstance(value, str) else value
