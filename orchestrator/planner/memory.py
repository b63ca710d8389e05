"""The bytes that a model's state takes on one GPU."""

from strategies.layout import Offload

MASTER_AND_MOMENTS, FP32_GRADIENT = 12, 4


def bytes_per_parameter(
    zero: int, shards: int, offload: Offload, number: int, layer: float, outside: float
) -> float:
    """`number` is the bytes of a number in the arithmetic. Gradients add up in fp32.

    `layer` and `outside` are the shares of the parameters in one layer, and in none.
    """
    whole = number + FP32_GRADIENT if zero < 2 else number if zero == 2 else 0
    sharded = MASTER_AND_MOMENTS + (FP32_GRADIENT if zero >= 2 else 0)
    # In the backward pass: this layer's gradient, the last one's on its way out, and the head's.
    passing = layer * (number + FP32_GRADIENT) + outside * number
    if zero == 3:  # and the weights of this layer, the next one, and what is outside the layers
        passing += (2 * layer + outside) * number
    return whole + passing + (sharded / (shards if zero else 1) if offload == "none" else 0)
