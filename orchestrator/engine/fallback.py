"""Dropping a fast path on all ranks when it has failed on any of them."""

from collections.abc import Callable

import torch
import torch.distributed as dist

from strategies.grid import Grid
from strategies.kernels.attention import kernel_on
from strategies.kernels.options import FastPath, KernelOptions
from strategies.verify.failures import FAILURES
from strategies.verify.kernels import failing


def check_on_device(options: KernelOptions, device: torch.device, dtype: torch.dtype) -> None:
    """Tries the fast paths that `options` uses. A process does the work only once."""
    failing(options.fast_paths(kernel_on(device, dtype, options)), device, dtype)


class Fallback:
    """Every rank of the grid makes the same calls in the same order."""

    def __init__(
        self,
        wanted: KernelOptions,
        grid: Grid,
        dtype: torch.dtype,
        all_gather: Callable[[float], list[list[float]]],
    ) -> None:
        self._grid, self._wanted = grid, wanted
        self._paths = wanted.fast_paths(kernel_on(grid.device, dtype, wanted))
        self.dropped: dict[FastPath, str] = {}
        """Holds the reason for each, and is the same on all ranks."""
        check_on_device(wanted, grid.device, dtype)
        self.agree(all_gather(self.has_news)[0])

    @property
    def kernels(self) -> KernelOptions:
        return self._wanted.without(self.dropped)

    @property
    def has_news(self) -> bool:
        """Whether a path has failed here that the other ranks do not know of."""
        return any(path in FAILURES and path not in self.dropped for path in self._paths)

    def agree(self, all_have_news: list[float]) -> None:
        """Takes each rank's `has_news`. The reasons are exchanged only if there are any."""
        if not any(all_have_news):
            return
        own = {path: FAILURES[path] for path in self._paths if path in FAILURES}
        found: list[dict[FastPath, str]] = [{}] * self._grid.layout.gpus
        dist.all_gather_object(found, own, group=self._grid["world"].process_group)
        for rank, failures in enumerate(found):
            for path, reason in failures.items():
                self.dropped.setdefault(path, f"on rank {rank} {reason}")
        if "compiled layers" in self.dropped:  # The stages that are already built look at this.
            FAILURES.setdefault("compiled layers", "it failed on another rank")
