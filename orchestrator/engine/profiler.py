"""This module traces the steps that `train.profile_steps` names, with `torch.profiler`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from torch.profiler import ProfilerActivity, profile

from strategies.grid import ParallelDims


@dataclass(frozen=True)
class StepProfiler:
    folder: Path  # The traces are written to this folder, which is on the rank's node.
    publish: Callable[[Path, str], None]  # It takes a trace file and its name in the run folder.

    @contextmanager
    def tracing(self, step: int, grid: ParallelDims) -> Iterator[None]:
        """Traces the `with` block, in a format that Perfetto and `chrome://tracing` can open."""
        activities = [ProfilerActivity.CPU]
        if grid.device.type == "cuda":
            activities.append(ProfilerActivity.CUDA)
        with profile(activities=activities, record_shapes=True) as profiler:
            yield
        name = f"step-{step}-rank-{grid.rank}.json"
        self.folder.mkdir(parents=True, exist_ok=True)
        profiler.export_chrome_trace(str(self.folder / name))
        self.publish(self.folder / name, f"profiles/{name}")
