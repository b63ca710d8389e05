"""This module builds a damaged token cache again, between two generations."""

from collections.abc import Callable

from orchestrator.controller.state import ControllerState, GiveUp
from orchestrator.controller.stop import StopSignal
from orchestrator.protocol.spec import TrainSpec
from orchestrator.record.result import RunFailed
from strategies import UserError

RepairTokens = Callable[[TrainSpec, Callable[[], None]], TrainSpec]
"""This returns the spec with intact token caches. It often calls its second argument."""


class _Interrupted(Exception):
    """The run was asked to stop while its token cache was being repaired."""


def try_repair(
    repair: RepairTokens, spec: TrainSpec, state: ControllerState, stop: StopSignal
) -> TrainSpec | GiveUp | None:
    """Returns the repaired spec, or the reason to give up. Returns None after a request to stop."""

    def check_stop() -> None:
        if stop.requested:
            raise _Interrupted

    try:
        return repair(spec, check_stop)
    except _Interrupted:
        return None
    except (UserError, RunFailed) as error:
        outcome = f"The run can resume from step {state.saved_step} once this is put right: {error}"
        message = f"{state.token_damage} The cache cannot be built again. {outcome}"
        return GiveUp(message, is_user_error=isinstance(error, UserError))
