"""This module reads where a run stands from its checkpoints and its events."""

from itertools import takewhile

from orchestrator.controller import best, events, rollback
from orchestrator.controller.state import ControllerState
from orchestrator.protocol.spec import TrainSpec
from orchestrator.record.display import Display
from orchestrator.record.folder import RunFolder
from orchestrator.record.logs import EVENTS, Line, has_fields
from orchestrator.state.checkpoint_dir import step_of
from orchestrator.state.eval_history import EvalHistory
from strategies import UserError


def initial_state(
    spec: TrainSpec, saved_step: int, now: float, history: EvalHistory | None = None
) -> ControllerState:
    """Returns a run's first state. `saved_step` is its latest checkpoint's step, or 0 if none."""
    state = ControllerState(spec.steps, spec.config.elastic, str(spec.checkpoint_dir.folder))
    state.patience, state.history = spec.config.train.patience, history or EvalHistory()
    state.step = state.max_step = state.saved_step = saved_step
    state.saved_at, state.phase = now, "finished" if state.is_complete else "planning"
    return state


def state_to_resume(
    spec: TrainSpec, folder: RunFolder, display: Display, now: float
) -> tuple[ControllerState, str]:
    """Returns the state that continues from the latest checkpoint, and a note for the user."""
    rollback.finish_rollback(spec.checkpoint_dir, folder, display)
    if (saved := step_of(spec.checkpoint_dir.latest())) > spec.steps:
        raise UserError(
            f"The run in {folder.uri} is at step {saved}, past the {spec.steps} that this asks "
            "for. Raise train.steps or train.epochs."
        )
    history, note = best.history_to_resume(spec)
    state = initial_state(spec, saved, now, history)
    state.checks = rollback.checks_to_resume(spec, folder)
    return state, note


def read_checkpoints(spec: TrainSpec, folder: RunFolder) -> events.CheckpointsRead:
    history, _ = best.history_to_resume(spec)
    good_step = rollback.good_step_to_resume(spec.checkpoint_dir, folder)
    return events.CheckpointsRead(step_of(spec.checkpoint_dir.latest()), history, good_step)


def events_of_last_generation(folder: RunFolder) -> list[Line]:
    """Returns the events since the last plan, the newest first."""
    return list(takewhile(lambda event: event.get("kind") != "plan", folder.lines(EVENTS)[::-1]))


def good_step_of_failed_check(folder: RunFolder) -> int | None:
    """Returns the last good step if a check of the last generation has failed."""
    found = (e for e in events_of_last_generation(folder) if e.get("kind") == "corruption")
    return next((e["good_step"] for e in found if has_fields(e, {"good_step": int})), None)


def was_killed(folder: RunFolder) -> bool:
    """Returns whether the run's last driver has ended without a `finish` event."""
    kinds = [line.get("kind") for line in folder.lines(EVENTS)]
    turns = [kind for kind in kinds if kind in ("plan", "adopted", "finish")]
    return bool(turns) and turns[-1] != "finish"
