"""Faster ways to the same numbers. Unlike the layout, they stay as they are for a whole run."""

from dataclasses import dataclass

LOGITS_AT_ONCE, MOST_CHUNKS = 2**23, 8
"""In the fused loss. Each chunk reads and rounds the head's whole gradient, so they are few."""


@dataclass(frozen=True)
class Tuning:
    fused_loss: bool = False
    """The head and the loss run together, on target tokens alone."""
    by_document: bool = False
    """Attention runs on each packed document apart, with no mask."""
    compile: bool = False
    fp8: bool = False
