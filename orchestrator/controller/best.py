"""This module keeps the best step and the stop by patience exact across failures and resumes."""

from contextlib import suppress
from dataclasses import replace

from orchestrator.controller.state import ControllerState
from orchestrator.protocol.spec import TrainSpec
from orchestrator.state.checkpoint_dir import step_of
from orchestrator.state.eval_history import EvalHistory
from orchestrator.state.manifest import CorruptCheckpoint, TrainState, read_train_state
from strategies import UserError

FINGERPRINT_LENGTH = 24  # The name of a token cache's folder starts with its fingerprint.


def history_to_resume(spec: TrainSpec) -> tuple[EvalHistory, str]:
    """Returns the latest checkpoint's evaluations that still count, and a note if some do not."""
    data = spec.eval_tokens.name[:FINGERPRINT_LENGTH] if spec.eval_tokens else ""
    blank = EvalHistory(data, keeps_best=spec.config.keeps_best)
    checkpoints, saved = spec.checkpoint_dir.list_complete(), TrainState()
    if checkpoints:
        with suppress(CorruptCheckpoint):  # Loading it fails too, and the run then falls back.
            saved = read_train_state(checkpoints[-1])
    history, is_finished = saved.eval_history, saved.step == spec.steps
    anew = f"The best step is chosen among the steps after {saved.step}."
    if history == EvalHistory() or not data:  # Earlier releases saved no evaluations.
        return blank, anew if data and saved.step and not is_finished else ""
    if history.data != data and not is_finished:
        return blank, f"The held-out data has changed, so its earlier losses do not count. {anew}"
    best = history.best_step
    if not blank.keeps_best or not best or best in map(step_of, checkpoints):
        return replace(history, keeps_best=blank.keeps_best), ""
    problem = f"Step {best} has the lowest held-out loss, but"
    if history.keeps_best:
        raise UserError(
            f"{problem} its checkpoint is no longer in {spec.checkpoint_dir.folder}. Put it back, "
            "or set checkpoint.keep_best=false."
        )
    problem += " it was not kept, as checkpoint.keep_best was off."
    if is_finished or history.is_out_of(spec.config.train.patience):
        raise UserError(
            f"{problem} The run has ended, so train again with that key in a new run.dir, or "
            "set checkpoint.keep_best=false."
        )
    return replace(blank, first_loss=history.first_loss), f"{problem} {anew}"


def lacks_best(state: ControllerState, candidate: TrainState) -> bool:
    """Returns whether a run that went on from `candidate` would lose its best step's weights."""
    return candidate.eval_history.kept_step not in (None, candidate.step, state.history.kept_step)


def may_restore(state: ControllerState, snapshot: TrainState) -> bool:
    """Returns whether a snapshot agrees with the latest checkpoint about the evaluations."""
    if snapshot.step > state.saved_step:
        return not lacks_best(state, snapshot)
    # Another layout rounds differently, so a repeated evaluation could contradict the saved one.
    own, saved = snapshot.eval_history, state.history
    agrees = (own.best_step, own.since_best) == (saved.best_step, saved.since_best)
    return agrees or not (state.patience or saved.keeps_best)
