"""This module has the transition with which a new driver takes up the state of a dead one."""

from orchestrator.common.format import pluralize
from orchestrator.controller import events
from orchestrator.controller.actions import Notify
from orchestrator.controller.transition import Transition


def adopt(run: Transition, event: events.Adopted) -> None:
    """Updates the dead driver's state. It keeps the quarantines, the limits and the counts."""
    state = run.state
    fields = {"epoch": event.epoch, "pids": event.pids, "phase": state.phase}
    # The checkpoint folder knows best: a commit may have come after the record, or never ended.
    if state.saved_step != event.saved_step:
        state.saved_step, state.saved_at = event.saved_step, run.now
    state.history, state.max_step = event.history, max(state.max_step, event.saved_step)
    # Requests, and a reason to give up, belong to one command. The user has given a new one since.
    state.error, state.stop_requested, state.request = None, False, None
    state.save_wanted, state.is_save_asked = None, False
    state.waiting_since, state.waiting_message, state.saves_failing_since = None, "", None
    if state.is_generation_running and not event.is_generation_whole:
        run.end_training()
    elif not state.is_generation_running and state.phase != "stopping":
        state.phase = "recovering"  # The location of the snapshot's shards was not recorded.
    outcome = "Training goes on." if state.is_generation_running else "A new plan follows."
    message = f"This driver has taken over {pluralize(len(event.pids), 'worker')}. {outcome}"
    run.do(Notify(message, "Adopted", "adopted", fields))
