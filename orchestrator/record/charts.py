"""The geometry of a line chart over steps. However long the run, it has few points."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

WIDTH, HEIGHT = 960, 230
LEFT, RIGHT, TOP, BOTTOM = 64, 14, 22, 26
MOST_POINTS = 480
Points = Sequence[tuple[float, float | None]]


@dataclass(frozen=True)
class Chart:
    last_step: int
    low: float
    high: float

    @classmethod
    def over(cls, points: Points, last_step: int, *, from_zero: bool) -> "Chart":
        values = [value for _, value in points if value is not None] or [0.0]
        low, high = 0.0 if from_zero else min(values), max(values)
        means = [part[:, 1].mean() for part in _stretches(points)] or [high]
        high = min(high, 2 * max(means) - low)  # one spike must not flatten a long run's line
        margin = (high - low) * 0.05 or 1.0
        return cls(max(last_step, 1), low if from_zero else low - margin, high + margin)

    def x(self, step: float) -> float:
        return round(LEFT + step / self.last_step * (WIDTH - LEFT - RIGHT), 1)

    def y(self, value: float) -> float:
        value = min(value, self.high)
        return round(
            TOP + (self.high - value) / (self.high - self.low) * (HEIGHT - TOP - BOTTOM), 1
        )

    def line(self, points: Points) -> str:
        """Through the mean of each stretch."""
        return self._joined([(*part.mean(0),) for part in _stretches(points)])

    def band(self, points: Points) -> str:
        """From the least to the most of each stretch, so that a spike still shows."""
        parts = _stretches(points)
        upper = [(part[:, 0].mean(), part[:, 1].max()) for part in parts]
        return self._joined(upper + [(part[:, 0].mean(), part[:, 1].min()) for part in parts[::-1]])

    @property
    def steps(self) -> list[float]:
        return [step for step in _ticks(0, self.last_step, 8) if step == int(step)]

    @property
    def values(self) -> list[float]:
        return _ticks(self.low, self.high, 5)

    def _joined(self, points: Sequence[Sequence[float]]) -> str:
        return " ".join(f"{self.x(step)},{self.y(value)}" for step, value in points)


def _stretches(points: Points) -> list[np.ndarray]:
    known = np.array([point for point in points if point[1] is not None], float)
    return np.array_split(known, min(len(known), MOST_POINTS)) if len(known) else []


def _ticks(low: float, high: float, most: int) -> list[float]:
    unit = 10.0 ** math.floor(math.log10((high - low) / most))
    unit *= next(factor for factor in (1, 2, 5, 10) if (high - low) / (unit * factor) <= most)
    return [round(n * unit, 12) for n in range(math.ceil(low / unit), math.floor(high / unit) + 1)]
