"""The constants of the speed model. `python -m benchmarks.fit` prints the fitted ones."""

from typing import NamedTuple


class Constants(NamedTuple):
    matmul_share: float = 1.0
    """Of the maker's peak, that a large product of matrices reaches while it computes."""
    matmul_flops_per_byte: float = 520.0
    """How much of a product's arithmetic one byte from memory feeds."""
    attention_flops_per_byte: float = 63.9
    """The same for fused attention, whose softmax does not run on tensor cores."""
    width_passes: float = 93.1
    """How often a layer reads or writes a token's activation, outside its products."""
    logit_bytes: float = 50.2
    """That the loss reads and writes for each logit."""
    recompute_share: float = 0.2
    """What full recompute adds to a layer's products. It stops short of the last one."""
    launch_seconds: float = 0.00412
    """That the host takes to issue a layer's two passes. The GPU can be no faster."""
    collective_launch_seconds: float = 6.88e-05
    """That it takes to issue each collective in a layer."""
    link_share: float = 0.788
    """Of a link's peak, that a large message reaches."""
    congestion: float = 0.155
    """A collective over n nodes gets the network's speed divided by n to this power."""
    hop_seconds: float = 1.16e-05
    """A message's latency between two GPUs."""
    node_seconds: float = 0.000114
    """What crossing to another node adds to it."""
    overlap: float = 0.974
    """The share of ZeRO's traffic that can hide behind arithmetic, where there is enough."""
    handover_seconds: float = 0.000803
    """That a stage loses at each micro-batch by waiting for its neighbours."""
    lockstep_seconds: float = 0.00189
    """That each TP rank adds to the issue of a layer, in a pipeline that crosses nodes."""
    card_scaling: float = 0.441
    """A collective that has n network cards on a node gets n to this power times one's speed."""

    # Assumed: no measurement bears on these.
    pcie_sharing: float = 0.5
    """GPUs without NVLink go through switches and the host, and get this share of their slots."""
    host_bytes_per_second: float = 8e9
    """That one rank moves through host memory, in an offloaded update."""
    disk_bytes_per_second: float = 2e9
    """Of one node."""


FITTED = Constants()
COMPILED = {
    "matmul_flops_per_byte": 900.0,
    "width_passes": 45.0,
    "logit_bytes": 12.0,
    "launch_seconds": 0.003,
}
"""These take the place of the fitted constants where layers are compiled on a real GPU. They come
from the profiles of a prototype on one H100, and `python -m benchmarks.gpu` checks them."""
CUDNN_FLOPS_PER_BYTE = 160.0
"""This is `attention_flops_per_byte` for whole rows in that profile."""
ROUTING_PASSES = 64
"""Routing reads or writes a token's width so often for each expert that the token goes to. This
accounts for the time that an uncompiled mixture of experts took on one H100. Compiling is assumed
to halve it."""
ADAPTER_PASSES = 4
"""An adapter reads or writes its projection's input and output so often, in both passes."""
