"""These are the command line's options, which apply to every part."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

PEER_MICRO_BATCH = "peer.micro_batch"
"""`--set` takes this key beside the product's own."""


class GpuInfo(NamedTuple):
    """This describes the GPU to the planner, with the values that its driver reports."""

    name: str
    memory_bytes: int


@dataclass(frozen=True)
class Options:
    out: Path
    gpu: GpuInfo
    rehearse: bool
    only: str
    """A case runs only if this regular expression matches a part of its name."""
    keys: dict[str, Any]
    profile: bool
    part_seconds: float
    """Each part ends after this time."""

    def selects(self, case: str) -> bool:
        return bool(re.search(self.only, case))

    @property
    def log(self) -> Path:
        """Every child process appends its output to this file."""
        return self.out / "log.txt"
