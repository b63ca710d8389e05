"""What the planner knows of the model and of the cluster."""

from collections.abc import Callable
from dataclasses import dataclass

from strategies.layout import Feature


@dataclass(frozen=True)
class ModelShape:
    parameters: int
    layers: tuple[int, ...]
    """The parameters of each layer."""
    width: int
    vocabulary: int
    heads: frozenset[tuple[int, int]]
    """The query heads and KV heads of each kind of attention block."""
    experts: int = 0
    """In a layer."""
    in_experts: int = 0
    """Parameters, in all layers."""
    active: tuple[int, ...] | None = None
    """With experts: the parameters of each layer that one token goes through."""


@dataclass(frozen=True)
class Node:
    id: str
    """Ray's. Several nodes may share a host."""
    host: str
    gpus: int
    """Those that are free for this run."""
    virtual: bool = True
    gpu_memory: int | None = None
    bf16: bool = True


@dataclass(frozen=True)
class Workload:
    model: ModelShape
    global_batch: int
    seq_len: int
    refusal: Callable[[Feature], str | None] = lambda _: None
    """Why a feature is not exact on this model, if it is not."""
