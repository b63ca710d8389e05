"""Finding a rank that is slower than its peers.

Whole steps say nothing, as all ranks wait for the slowest. A layer's own forward pass does.
"""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from statistics import median
from typing import Any

import torch

from orchestrator.engine.job import Straggling
from strategies import Layout, hooks
from strategies.stage import Stage

SLOWER, STEPS_IN_A_ROW = 1.5, 20
SMALLEST_GAP_SECONDS = 0.005
"""Less than this is the operating system's noise."""


class Pace:
    """Times the first forward pass of this rank's first layer, in each step."""

    def __init__(self, stage: Stage) -> None:
        self._on_gpu = stage.grid.device.type == "cuda"
        self._marks: list[Any] = []
        self.seconds = 0.0
        """Of the step before, as are `tokens`."""
        self.tokens = self._tokens = 0
        layer = stage.layers[0]
        hooks.replace_forward(layer, partial(self._timed, layer.forward))

    def _timed(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._marks or not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        self._tokens = hooks.activation_in(args, kwargs).shape[:-1].numel()
        started = self._mark()
        output = forward(*args, **kwargs)
        self._marks = [started, self._mark()]
        return output

    def _mark(self) -> Any:
        if not self._on_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def end_step(self) -> None:
        """Call it once the device has finished the step."""
        (start, end), self._marks, self.tokens = self._marks, [], self._tokens
        self.seconds = start.elapsed_time(end) / 1000 if self._on_gpu else end - start


class Stragglers:
    def __init__(self, layout: Layout) -> None:
        self._stage_size = layout.gpus // layout.pp
        self._slow_steps: Counter[int] = Counter()
        self._named: set[int] = set()

    def after_step(self, paces: Sequence[tuple[float, float]]) -> Iterator[Straggling]:
        """From each rank's seconds and tokens. Its peers are its stage. It is named once."""
        for first in range(0, len(paces), self._stage_size):
            stage = paces[first : first + self._stage_size]
            others = sorted(stage)[:-1] or stage
            seconds, tokens = (median(column) for column in zip(*others, strict=True))
            for rank, (pace, own_tokens) in enumerate(stage, first):
                usual = seconds * max(own_tokens / max(tokens, 1), 1)
                slow = pace > max(SLOWER * usual, usual + SMALLEST_GAP_SECONDS)
                self._slow_steps[rank] = (self._slow_steps[rank] + 1) * slow
                if self._slow_steps[rank] == STEPS_IN_A_ROW and rank not in self._named:
                    self._named.add(rank)
                    yield Straggling(rank, pace / usual)
