"""This module finds a slow rank by timing one layer, since all ranks have the same step time."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from statistics import median
from typing import Any

import torch

from orchestrator.protocol.reports import StragglerDetected
from strategies import Layout, hooks
from strategies.stage import Stage

SLOWDOWN_THRESHOLD, STEPS_IN_A_ROW = 1.5, 20
MIN_GAP_SECONDS = 0.005  # A smaller gap between ranks counts as operating system noise.


class LayerTimer:
    """This class times the first forward pass of the rank's first layer in each step."""

    def __init__(self, stage: Stage) -> None:
        self._on_gpu = stage.grid.device.type == "cuda"
        self._timestamps: list[Any] = []
        self.seconds = 0.0  # `seconds` and `tokens` describe the timed pass of the previous step.
        self.tokens = self._tokens = 0
        layer = stage.layers[0]
        hooks.replace_forward(layer, partial(self._timed, layer.forward))

    def _timed(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._timestamps or not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        self._tokens = hooks.activation_in(args, kwargs).shape[:-1].numel()
        started = self._timestamp()
        output = forward(*args, **kwargs)
        self._timestamps = [started, self._timestamp()]
        return output

    def _timestamp(self) -> Any:
        if not self._on_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def end_step(self) -> None:
        """Updates `seconds` and `tokens`. Call it once the device has finished the step."""
        (start, end), self._timestamps, self.tokens = self._timestamps, [], self._tokens
        self.seconds = start.elapsed_time(end) / 1000 if self._on_gpu else end - start


class StragglerDetector:
    def __init__(self, layout: Layout) -> None:
        self._stage_size = layout.gpus // layout.pp
        self._slow_steps: Counter[int] = Counter()
        self._reported: set[int] = set()

    def after_step(self, timings: Sequence[tuple[float, float]]) -> Iterator[StragglerDetected]:
        """Yields each straggler once, given every rank's (seconds, tokens) from its `LayerTimer`.

        A rank is compared with the median of its pipeline stage, without the stage's slowest rank.
        """
        for first in range(0, len(timings), self._stage_size):
            stage = timings[first : first + self._stage_size]
            others = sorted(stage)[:-1] or stage
            seconds, tokens = (median(column) for column in zip(*others, strict=True))
            for rank, (rank_seconds, rank_tokens) in enumerate(stage, first):
                expected = seconds * max(rank_tokens / max(tokens, 1), 1)
                slow = rank_seconds > max(SLOWDOWN_THRESHOLD * expected, expected + MIN_GAP_SECONDS)
                self._slow_steps[rank] = self._slow_steps[rank] + 1 if slow else 0
                if self._slow_steps[rank] == STEPS_IN_A_ROW and rank not in self._reported:
                    self._reported.add(rank)
                    yield StragglerDetected(rank, rank_seconds / expected)
