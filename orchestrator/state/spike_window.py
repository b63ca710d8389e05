"""This module keeps the recent losses and gradient norms, against which a step may be a spike.

Both vary by factors, so the window holds their logarithms. For the loss that is `asinh`, which is
linear near 0, and allows the negative values that a custom loss may have.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

WINDOW_STEPS, MIN_STEPS = 128, 3
LOSS_LEVEL_STEPS = 8
"""The usual loss is the mean of only this many steps, because the loss may be falling steeply."""
DEVIATIONS = 8  # A spike is at least this many standard deviations above the usual value.
MIN_LOSS_RISE, MIN_NORM_RISE = math.log(1.2), math.log(16)
"""A spike is also at least this far above the usual value. With small batches, a healthy run has
single steps whose norm is ten times the usual one."""
SHORT_WINDOW_MARGIN = 8  # This is divided by the window's length, and added to the margin.
MAX_MARGIN = math.log(1000)  # Without this, one spike in a short window would hide all others.
MAX_STREAK = 3  # After this many spikes in a row, their level is the new normal.
SMALLEST_NORM = 1e-30


@dataclass(frozen=True)
class SpikeWindow:
    """This is a part of the saved state, so a resumed run decides as an undisturbed one does."""

    log_losses: tuple[float, ...] = ()
    log_norms: tuple[float, ...] = ()
    streak: int = 0  # This counts the latest spikes in a row.

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "SpikeWindow":
        losses, norms = (tuple(fields.get(name, ())) for name in ("log_losses", "log_norms"))
        return cls(losses, norms, fields.get("streak", 0))

    def is_spike(self, loss: float, norm: float) -> bool:
        """Returns whether the step is far above the window, or is not finite."""
        values = _logarithms(loss, norm)
        return not math.isfinite(loss + norm) or self._clipped(*values) != values

    def after(self, loss: float, norm: float) -> "SpikeWindow":
        """Adds a step. A spike is clipped to the limit, so it raises the limit only a little.

        One large spike therefore hides no later one, but spikes that keep coming become normal.
        """
        if not math.isfinite(loss + norm) or not norm:  # A step without targets has no gradient.
            return self
        values = _logarithms(loss, norm)
        log_loss, log_norm = clipped = self._clipped(*values)
        streak = 0 if clipped == values else self.streak + 1
        if streak == MAX_STREAK:
            return SpikeWindow()
        losses, norms = (*self.log_losses, log_loss), (*self.log_norms, log_norm)
        return SpikeWindow(losses[-WINDOW_STEPS:], norms[-WINDOW_STEPS:], streak)

    def _clipped(self, log_loss: float, log_norm: float) -> tuple[float, float]:
        loss_limit = _limit(self.log_losses, LOSS_LEVEL_STEPS, MIN_LOSS_RISE)
        norm_limit = _limit(self.log_norms, WINDOW_STEPS, MIN_NORM_RISE)
        return min(log_loss, loss_limit), min(log_norm, norm_limit)


def _limit(values: Sequence[float], level_steps: int, min_rise: float) -> float:
    """Returns the highest value that is no spike.

    The deviation is estimated from the gaps between consecutive steps, which a trend hardly widens.
    """
    if (count := len(values)) < MIN_STEPS:
        return math.inf
    deviation = math.dist(values[1:], values[:-1]) / math.sqrt(2 * (count - 1))
    margin = max(DEVIATIONS * deviation, min_rise) + SHORT_WINDOW_MARGIN / count
    return fmean(values[-level_steps:]) + min(margin, MAX_MARGIN)


def _logarithms(loss: float, norm: float) -> tuple[float, float]:
    return math.asinh(loss), math.log(max(norm, SMALLEST_NORM))
