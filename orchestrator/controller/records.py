"""These values describe the controller to the next driver, which reads them from Ray's head."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from orchestrator.planner.plan import Plan
from orchestrator.planner.shape import Workload
from orchestrator.protocol.reports import StepFinished


class Generation(NamedTuple):
    plan: Plan
    workers: list[dict[str, Any]]  # These describe the ranks, as in the `plan` event.
    attempt: str

    def without_check(self) -> Self:
        return self._replace(plan=_with_check(self.plan, None))

    def plan_for(self, work: Workload) -> Plan:
        """Returns the plan, with the parity check that a recorded plan lacks."""
        return _with_check(self.plan, work.unsupported_reason)


@dataclass(frozen=True)
class ControllerRecord:
    state: str  # This is the JSON of the `ControllerState`.
    generation: Generation | None
    handled: int  # `state` includes the effects of this many of the generation's reports.
    unstored: tuple[StepFinished, ...]  # These steps are logged, but may not have reached storage.


class Adoption(NamedTuple):
    """This is what a new driver has found on the cluster."""

    record: ControllerRecord
    epoch: int
    pids: list[int]  # These are the process ids of the adopted workers.
    is_generation_whole: bool  # This is true if every rank is alive, and has begun to train.
    acknowledged: int  # Rank 0 no longer has this many of its first reports.


def _with_check(plan: Plan, check: Any) -> Plan:
    """Replaces the workload's parity check, which holds a model and cannot be pickled."""
    first, *others = (
        replace(estimate, work=replace(estimate.work, unsupported_reason=check))
        for estimate in (plan.estimate, *plan.runners_up)
    )
    return replace(plan, estimate=first, runners_up=tuple(others))
