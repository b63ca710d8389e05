"""This module has the transitions with which a driver catches up after a time without one."""

from dataclasses import replace

from orchestrator.common.format import pluralize
from orchestrator.controller import events
from orchestrator.controller.actions import Notify
from orchestrator.controller.transition import Transition


def adopt(run: Transition, event: events.Adopted) -> None:
    """Updates the dead driver's state. It keeps the quarantines, the limits and the counts."""
    state = run.state
    fields = {"epoch": event.epoch, "pids": event.pids, "phase": state.phase}
    follow_checkpoints(run, event.checkpoints)
    # Requests, and a reason to give up, belong to one command. The user has given a new one since.
    state.error, state.stop_requested, state.request = None, False, None
    state.save_wanted, state.is_save_asked = None, False
    state.waiting_since, state.waiting_message = None, ""
    if event.good_step is not None and (state.is_generation_running or state.phase == "stopping"):
        # Rank 0 may have died with its report, and the stores still have the spoiled steps.
        good = max(state.checks.good_saved_step, event.good_step)
        state.checks = replace(state.checks, is_rolling_back=True, good_saved_step=good)
    if state.is_generation_running and not event.is_generation_whole:
        run.end_training()
    elif not state.is_generation_running and state.phase != "stopping":
        state.phase = "recovering"  # The location of the snapshot's shards was not recorded.
    outcome = "Training goes on." if state.is_generation_running else "A new plan follows."
    message = f"This driver has taken over {pluralize(len(event.pids), 'worker')}. {outcome}"
    run.do(Notify(message, "Adopted", "adopted", fields))


def follow_checkpoints(run: Transition, found: events.CheckpointsRead) -> None:
    """Trusts the folder, in which drafts may have been published and checkpoints set aside."""
    state = run.state
    if found.saved_step > state.saved_step:  # The ranks have reached that step.
        state.step = max(state.step, found.saved_step)
    if found.saved_step != state.saved_step:
        state.saved_step, state.saved_at = found.saved_step, run.now
    state.history, state.max_step = found.history, max(state.max_step, found.saved_step)
    state.saves_failing_since = None
    good_saved_step = max(state.checks.good_saved_step, found.good_step)
    state.checks = replace(state.checks, good_saved_step=good_saved_step)
