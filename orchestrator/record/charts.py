"""This module computes the SVG coordinates of line charts of metrics over steps.

Coordinates are percentages of the plot, so a chart fits any width and its labels keep their size.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

MAX_POINTS = 400
LOG_SCALE_RATIO = 30
"""An axis is logarithmic if its highest value is this many times its lowest, unless it shows 0."""


@dataclass(frozen=True)
class Series:
    """Consecutive values are grouped into buckets, so that a long run gives a small file."""

    steps: np.ndarray  # Each of these arrays has one value for each bucket.
    means: np.ndarray
    lows: np.ndarray
    highs: np.ndarray

    @classmethod
    def of(cls, steps: np.ndarray, values: np.ndarray, limit: int = MAX_POINTS) -> Self:
        steps, values = steps[np.isfinite(values)], values[np.isfinite(values)]
        edges = np.linspace(0, len(values), min(len(values), limit) + 1).round().astype(int)
        starts, sizes = edges[:-1], np.diff(edges)
        means = (np.add.reduceat(column, starts) / sizes for column in (steps, values))
        return cls(*means, *(f.reduceat(values, starts) for f in (np.minimum, np.maximum)))

    @classmethod
    def of_losses(cls, losses: Mapping[int, float | None], limit: int = MAX_POINTS) -> Self:
        return cls.of(np.array(list(losses), float), np.array(list(losses.values()), float), limit)

    def __len__(self) -> int:
        return len(self.steps)


@dataclass(frozen=True)
class Chart:
    last_step: float
    low: float  # The y axis runs from `low` to `high`, which are exponents of 10 if `is_log`.
    high: float
    is_log: bool

    @classmethod
    def over(
        cls,
        series: Sequence[Series],
        last_step: float,
        *,
        from_zero: bool = False,
        ceiling: float = math.inf,
    ) -> Self:
        series = [one for one in series if len(one)]
        low = min((one.lows.min() for one in series), default=0.0)
        high = min(ceiling, max((one.highs.max() for one in series), default=0.0))
        low = min(low, 0.0) if from_zero else low
        if is_log := bool(0 < low * LOG_SCALE_RATIO < high):
            low, high = math.log10(low), math.log10(high)
        else:  # A single spike must not flatten the line.
            high = min(high, 2 * max((one.means.max() for one in series), default=0.0) - low)
        margin = max((high - low) * 0.05, abs(high) * 1e-4) or 1.0
        last_step = max([last_step, 1, *(one.steps[-1] for one in series)])
        return cls(last_step, low if from_zero else low - margin, high + margin, is_log)

    def x(self, step: float) -> float:
        return round(100 * min(step / self.last_step, 1), 2)

    def y(self, value: float) -> float:
        value = math.log10(value) if self.is_log else value
        return round(100 * (self.high - min(value, self.high)) / (self.high - self.low), 1)

    def line(self, series: Series) -> str:
        """Returns the SVG points of a line through the mean of each bucket."""
        return self._svg_points(series.steps, series.means)

    def band(self, series: Series) -> str:
        """Returns the SVG points of a polygon around each bucket's range, which shows spikes."""
        if (series.lows == series.highs).all():
            return ""
        upper = self._svg_points(series.steps, series.highs)
        return f"{upper} {self._svg_points(series.steps[::-1], series.lows[::-1])}"

    @property
    def step_ticks(self) -> list[float]:
        return [step for step in _ticks(0, self.last_step, 6) if step == int(step)]

    @property
    def value_ticks(self) -> list[float]:
        if not self.is_log:
            return _ticks(self.low, self.high, 6)
        if self.high - self.low > 3:
            return [10.0**n for n in _ticks(self.low, self.high, 6) if n == int(n)]
        powers = range(math.floor(self.low), math.ceil(self.high))
        ticks = (factor * 10.0**n for n in powers for factor in (1, 3))
        return [tick for tick in ticks if self.low <= math.log10(tick) <= self.high]

    def _svg_points(self, steps: np.ndarray, values: np.ndarray) -> str:
        pairs = zip(steps.tolist(), values.tolist(), strict=True)
        return " ".join(f"{self.x(step):g},{self.y(value):g}" for step, value in pairs)


def _ticks(low: float, high: float, limit: int) -> list[float]:
    unit = 10.0 ** math.floor(math.log10((high - low) / limit))
    unit *= next((factor for factor in (1, 2, 5) if (high - low) / (unit * factor) <= limit), 10)
    return [round(n * unit, 15) for n in range(math.ceil(low / unit), math.floor(high / unit) + 1)]


def format_tick(value: float) -> str:
    if 0 < abs(value) < 1e-2 or abs(value) >= 1e12:
        mantissa, exponent = f"{value:.3e}".split("e")
        return f"{float(mantissa):g}e{int(exponent)}"
    units = (("B", 1e9), ("M", 1e6), ("k", 1e3))
    name, unit = next((unit for unit in units if abs(value) >= unit[1]), ("", 1))
    return f"{value / unit:.5g}{name}"
