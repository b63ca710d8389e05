"""These transitions serve whoever watches a run: they answer `save`, and say when it is at risk."""

from orchestrator.controller import actions, events
from orchestrator.controller.actions import Notify
from orchestrator.controller.state import ControllerState
from orchestrator.controller.transition import Transition
from orchestrator.protocol import reports

NO_ROOM = (
    "Snapshots have stopped, because the new plan has no room for them. Until a plan has, a "
    "failure goes back to the last checkpoint."
)
HEAD_SILENT = (
    "Ray's head does not answer. If that lasts, the workers save and exit, and this command ends "
    "within about a minute. Then run it again on a working cluster."
)


def after_event(run: Transition, event: events.Event, before: ControllerState) -> None:
    """`decide` calls this after it has handled the event. `before` is the state that it got."""
    state = run.state
    match event:
        case events.SaveRequested():
            state.save_wanted, state.is_save_asked = state.step + 1, False
        case reports.StateRestored(step) if state.save_wanted:
            # New workers are asked again. After a rollback, their first step is good enough.
            state.save_wanted, state.is_save_asked = min(state.save_wanted, step + 1), False
        case reports.CheckpointFailed(step=step, reason=reason):
            folder = state.checkpoint_folder
            _save_failed(run, f"Step {step} cannot be saved in {folder}: {reason}.")
        case events.GenerationStarted(plan) if before.plan and before.plan.snapshots_fit:
            if not plan.snapshots_fit:
                state.is_unprotected = True
                run.do(Notify(NO_ROOM, "Warning", "unprotected"))
        case reports.SnapshotsStopped():
            state.is_unprotected = True
        case reports.SnapshotReplicated() if state.is_unprotected:
            state.is_unprotected = False
            run.do(Notify("Snapshots work again.", "Note", "protected"))
    if state.save_wanted:
        _go_on_saving(run, state.save_wanted)


def waiting_for(state: ControllerState) -> str:
    """Returns what the run waits for, or an empty text if it is not waiting."""
    is_disk_full = state.phase == "saving" and state.saves_failing_since is not None
    return state.waiting_message if is_disk_full or _waits_for_gpus(state) else ""


def _waits_for_gpus(state: ControllerState) -> bool:
    return state.phase == "planning" and state.waiting_since is not None


def _go_on_saving(run: Transition, wanted: int) -> None:
    state = run.state
    # A run that waits for GPUs has saved all that it can.
    if state.saved_step >= wanted or _waits_for_gpus(state):
        state.save_wanted = None
        run.do(actions.AnswerSave(state.saved_step))
    elif state.phase == "training" and not state.is_save_asked:
        state.is_save_asked = True
        run.do(actions.AskWorkers("save"))


def _save_failed(run: Transition, problem: str) -> None:
    state = run.state
    if state.save_wanted:
        state.save_wanted = None
        run.do(actions.AnswerSave(f"{problem} The earlier checkpoints are intact."))
    message = f"{problem} The run cannot go on until it is saved."
    if state.phase == "saving" and state.waiting_message != message:
        state.waiting_message = message
        run.do(Notify(message, "Waiting", "waiting"))
