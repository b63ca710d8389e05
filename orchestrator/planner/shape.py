"""What the planner knows of the model and of the cluster."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ModelShape:
    parameters: int
    layers: tuple[int, ...]
    """The parameters of each layer."""
    width: int
    vocabulary: int
    heads: frozenset[tuple[int, int]]
    """The query heads and KV heads of each kind of attention block."""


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
