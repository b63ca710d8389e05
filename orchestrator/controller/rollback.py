"""This module does a rollback's I/O, and finds the last good step again when a run resumes."""

from contextlib import suppress
from functools import partial

from orchestrator.common.format import numbered
from orchestrator.controller import best
from orchestrator.controller.check_history import CheckHistory
from orchestrator.controller.event_log import EventLog
from orchestrator.controller.events import RolledBack
from orchestrator.protocol.spec import TrainSpec
from orchestrator.record.display import Display, short
from orchestrator.record.folder import RunFolder
from orchestrator.record.logs import EVENTS, has_fields
from orchestrator.state.checkpoint_dir import SUSPECT_MARK, LocalCheckpointDir, step_of
from orchestrator.state.manifest import CorruptCheckpoint, read_train_state


def roll_back(spec: TrainSpec, log: EventLog, good_step: int) -> RolledBack:
    """Sets aside the checkpoints after `good_step`, and describes the latest one that is left."""
    checkpoints = spec.checkpoint_dir
    log.uploads.add(log.folder.upload)  # The `corruption` event lets a new driver finish this.
    log.uploads.finish()
    _set_aside(checkpoints, log.folder, log.display, good_step)
    log.uploads.add(log.folder.upload)
    history, _ = checkpoints.retry.call(partial(best.history_to_resume, spec))
    return RolledBack(step_of(checkpoints.retry.call(checkpoints.latest)), history)


def finish_rollback(checkpoints: LocalCheckpointDir, folder: RunFolder, display: Display) -> None:
    """Completes a rollback in which the last driver died. Call it before choosing a checkpoint."""
    events = folder.lines(EVENTS, '"good_step"')
    last = next((e for e in reversed(events) if has_fields(e, {"good_step": int})), {})
    if last.get("kind") == "corruption":
        _set_aside(checkpoints, folder, display, last["good_step"])


def checks_to_resume(spec: TrainSpec, folder: RunFolder) -> CheckHistory:
    good_step = good_step_to_resume(spec.checkpoint_dir, folder)
    has_audits = spec.config.guard.audit_every_steps != 0
    return CheckHistory(has_audits=has_audits, good_step=good_step)


def good_step_to_resume(checkpoints: LocalCheckpointDir, folder: RunFolder) -> int:
    """Returns the last step known to be good. A checkpoint that does not name one is trusted."""
    good = 0
    for checkpoint in reversed(complete := checkpoints.list_complete()):
        with suppress(CorruptCheckpoint):
            recorded = read_train_state(checkpoint).good_step
            good = step_of(checkpoint) if recorded is None else recorded
            break
    # A rollback may have set aside the only checkpoints that recorded a later check.
    returns = [event["step"] for event in folder.lines(EVENTS, '"kind": "rollback"')]
    return min(max([good, *returns[-1:]]), step_of(complete[-1])) if complete else 0


def _set_aside(
    checkpoints: LocalCheckpointDir, folder: RunFolder, display: Display, good_step: int
) -> None:
    """The checkpoints may be intact, so they are kept. The `rollback` event marks the end."""
    complete = checkpoints.retry.call(checkpoints.list_complete)
    later = [path for path in complete if step_of(path) > good_step]
    paths = [
        checkpoints.retry.call(partial(checkpoints.quarantine, p, SUSPECT_MARK)) for p in later
    ]
    saved_step = max((step_of(path) for path in complete if path not in later), default=0)
    fields = {"good_step": good_step, "paths": list(map(str, paths))}
    if not paths:
        folder.event(saved_step, "rollback", **fields)
        return
    steps, names = numbered("step", map(step_of, later)), ", ".join(map(short, paths))
    detail = f"What was saved at {steps} may be wrong, and is set aside as {names}."
    folder.event(saved_step, "rollback", detail=detail, **fields)
    display.say(detail, "Corrupt")
