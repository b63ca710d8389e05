"""This module turns a fast path off on all ranks when it has failed on any of them."""

from collections.abc import Callable

import torch
import torch.distributed as dist

from strategies.grid import ParallelDims
from strategies.kernels.attention import kernel_on
from strategies.kernels.failures import FAILURES
from strategies.kernels.options import FastPath, KernelOptions
from strategies.verify.kernels import failing


def check_on_device(options: KernelOptions, device: torch.device, dtype: torch.dtype) -> None:
    """Checks the fast paths that `options` uses, and records failures. The results are cached."""
    failing(options.fast_paths(kernel_on(device, dtype, options)), device, dtype)


class Fallback:
    """This class tracks which fast paths still work. All ranks must make the same calls to it."""

    def __init__(
        self,
        requested: KernelOptions,
        grid: ParallelDims,
        dtype: torch.dtype,
        all_gather: Callable[[float], list[list[float]]],
    ) -> None:
        self._grid, self._requested = grid, requested
        self._paths = requested.fast_paths(kernel_on(grid.device, dtype, requested))
        self.dropped: dict[FastPath, str] = {}  # Why each path was dropped. All ranks agree.
        check_on_device(requested, grid.device, dtype)
        self.share_failures(all_gather(self.has_new_failure)[0])

    @property
    def kernels(self) -> KernelOptions:
        return self._requested.without(self.dropped)

    @property
    def has_new_failure(self) -> bool:
        """Returns whether a path has failed on this rank without the other ranks knowing yet."""
        return any(path in FAILURES and path not in self.dropped for path in self._paths)

    def share_failures(self, has_new_failure: list[float]) -> None:
        """Takes every rank's `has_new_failure`. If any is true, the ranks exchange the reasons."""
        if not any(has_new_failure):
            return
        local = {path: FAILURES[path] for path in self._paths if path in FAILURES}
        by_rank: list[dict[FastPath, str]] = [{}] * self._grid.layout.gpus
        dist.all_gather_object(by_rank, local, group=self._grid["world"].process_group)
        for rank, failures in enumerate(by_rank):
            for path, reason in failures.items():
                self.dropped.setdefault(path, f"on rank {rank} {reason}")
        if "compiled layers" in self.dropped:  # This makes compiled layers run uncompiled here too.
            FAILURES.setdefault("compiled layers", "it failed on another rank")
