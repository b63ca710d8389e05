"""The bytes that a model's state takes on one GPU."""

from strategies.layout import Offload

MASTER_AND_MOMENTS, GRADIENT = 12, 4


def bytes_per_parameter(
    zero: int, shards: int, offload: Offload, compute_bytes: int, gathered: float
) -> float:
    """Gradients add up in fp32. `gathered` is the share of the weights in use at any one time."""
    whole = compute_bytes + GRADIENT if zero < 2 else compute_bytes if zero == 2 else 0
    sharded = MASTER_AND_MOMENTS + (GRADIENT if zero >= 2 else 0)
    passing = gathered * (compute_bytes + GRADIENT + (compute_bytes if zero == 3 else 0))
    return whole + passing + (sharded / (shards if zero else 1) if offload == "none" else 0)
