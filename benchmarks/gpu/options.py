"""What the command line asks of every part."""

import re
from dataclasses import dataclass, field
from typing import Any

PEER_KEYS = ("peer.micro_batch", "peer.compile")
"""`--set` takes these beside the product's own keys."""


@dataclass(frozen=True)
class Options:
    rehearse: bool = False
    only: str = ""
    """A regular expression. A case runs if it is found in the case's name."""
    keys: dict[str, Any] = field(default_factory=dict)
    profile: int = 0
    """How many of a step's kernels are listed."""

    def selects(self, case: str) -> bool:
        return bool(re.search(self.only, case))
