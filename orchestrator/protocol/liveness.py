"""These are a worker's answers to the driver's questions about whether its rank is stuck."""

from collections.abc import Mapping
from math import inf
from typing import NamedTuple

from orchestrator.common.progress import Phase

DEFAULT_GROUP = "default"
"""This names torch's default process group, which only a user's code uses."""


class Heartbeat(NamedTuple):
    """The driver asks for this about once a second."""

    phases: tuple[Phase, ...] = ()
    """These are the rank's nested phases. There are none before it starts or after it returns."""
    stalled_seconds: float = 0.0
    """The rank has made no progress for this long."""
    longest_step: float = 0.0
    is_waiting: bool = False
    """This is True if the rank's thread is in a call that waits for another process."""


class Inspection(NamedTuple):
    """The driver asks for this once, after it has found a hang."""

    phases: tuple[Phase, ...] = ()
    stalled_seconds: float = inf
    is_waiting: bool = False
    """This is True if the rank's thread waits for another process, or its GPU has queued work."""
    collectives: Mapping[str, int] = {}
    """This maps the name of each of the rank's groups to the operations that it has begun there."""
    place: str = ""
    """This names the function and the line in which the rank's thread is."""
    stacks: str = ""
