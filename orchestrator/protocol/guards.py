"""This module defines the reports of the guards against spikes and wrong numbers.

Rank 0 sends a step's reports before that step's `StepFinished` and `CheckpointWritten`.
"""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Spike:
    """A step's loss or gradient norm spiked or was not finite, and no replay cleared it.

    The step and `train.seed` determine its rows.
    """

    step: int
    loss: float
    grad_norm: float
    skipped: bool  # If true, the step's update was left out.
    replayed: bool  # If true, the step was computed again and gave the same result.
    on_other_gpus: bool = False
    """If false, the same GPUs computed the replay, so a GPU that is always wrong may be the cause.
    That is so with one replica."""


@dataclass(frozen=True)
class Miscomputed:
    """One computation of a step was wrong. A correct one replaced it, and training goes on."""

    step: int
    ranks: tuple[int, ...]  # These ranks computed wrong numbers. It is empty if that is not known.
    suspects: tuple[int, ...] = ()  # If `ranks` is empty, the fault was on one of these ranks.


@dataclass(frozen=True)
class StateSpoiled:
    """A check has failed, so the steps since the last `ChecksPassed` may be wrong.

    This is a generation's last report. All ranks then leave the loop without reporting or saving
    the step, and none of them offers its state to a recovery.
    """

    step: int
    check: Literal["audit", "replay", "checksum"]
    """With `audit`, an ordinary step gave two results. With `replay`, the replays of a spike kept
    disagreeing, so some GPU is wrong every time. With `checksum`, the replicas' states differ."""
    ranks: tuple[int, ...]  # These ranks computed wrong numbers. It is empty if that is not known.
    suspects: tuple[int, ...] = ()  # If `ranks` is empty, the fault was on one of these ranks.


@dataclass(frozen=True)
class ChecksPassed:
    """This step's audit agreed, and so did the replicas' checksums after its update.

    After `ReplaysStopped`, it stands for the checksums alone.
    """

    step: int


@dataclass(frozen=True)
class ReplaysStopped:
    """The user's model or loss gives a new result each time, so replays can prove nothing."""

    step: int
    reason: str


GuardReport = Spike | Miscomputed | StateSpoiled | ChecksPassed | ReplaysStopped
