"""This module publishes the drafts that workers have sealed while they had no driver."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

from orchestrator.controller import rollback
from orchestrator.record.display import Display
from orchestrator.record.folder import RunFolder
from orchestrator.record.logs import EVENTS, METRICS, SAMPLES, has_fields, identity_of_step
from orchestrator.state import drafts
from orchestrator.state.checkpoint_dir import LocalCheckpointDir, step_of
from orchestrator.state.drafts import Line, Seal, UnloggedLines
from orchestrator.state.manifest import CorruptCheckpoint, TrainState
from orchestrator.state.save_board import BOARD, wait_for_savers

if TYPE_CHECKING:
    from orchestrator.data.tokenizer import Tokenizer

LoadTokenizer = Callable[[], "Tokenizer | None"]
OnEvent = Callable[[Line], None]
WAITING = "The last driver's workers are still saving. This command goes on when they have ended."


def publish_drafts(
    folder: RunFolder,
    checkpoint_dir: LocalCheckpointDir,
    display: Display,
    tokenizer: LoadTokenizer = lambda: None,
    on_event: OnEvent = lambda _: None,
) -> bool:
    """Turns each usable draft into a checkpoint. Returns whether the checkpoints have changed.

    The caller holds the run's lock. `tokenizer` is called only to decode answers to `log.samples`.
    `on_event` gets the events that are logged from the seals, for `log.webhook`.
    """
    wait_for_savers(checkpoint_dir, partial(display.say, WAITING, "Waiting"))
    retry, published = checkpoint_dir.retry.call, None
    retry(partial(checkpoint_dir.discard_staging_dirs, f"{BOARD}*"))
    found = retry(partial(drafts.list_drafts, checkpoint_dir))
    publisher = _Publisher(folder, checkpoint_dir, display, cache(tokenizer), on_event)
    current = {path: seal for path, seal in found.items() if not _is_stale(seal, folder)}
    spoiled = (seal for seal in current.values() if seal.is_spoiled)
    good_until = [publisher.checked_step(seal) for seal in spoiled]
    for staging_dir, seal in found.items():
        if staging_dir in current and seal.is_spoiled:
            publisher.roll_back(seal)
        elif staging_dir in current and seal.step <= min(good_until, default=seal.step):
            published = retry(partial(publisher.publish, staging_dir, seal)) or published
        retry(partial(drafts.unseal, staging_dir))
    if published:
        display.say(f"The workers saved step {published.step} while they had no driver.", "Saved")
    return bool(published or good_until)


def _is_stale(seal: Seal, folder: RunFolder) -> bool:
    """Returns whether the run has left the draft's state behind, so that it must not return to it.

    Workers that were cut off from their driver can seal a draft long after it has replaced them.
    """
    is_in_doubt = False
    for event in folder.lines(EVENTS):
        kind = event.get("kind")
        # A later driver has gone on from an older checkpoint, perhaps with other settings.
        is_start = kind in ("plan", "adopted") and has_fields(event, {"epoch": int})
        if is_start and event["epoch"] > seal.epoch:
            return True
        # Only a check that has failed since the draft's generation began puts its steps in doubt.
        if kind == "plan" and event.get("generation") == seal.generation:
            is_in_doubt = False
        elif kind == "corruption" and has_fields(event, {"good_step": int}):
            is_in_doubt |= event["good_step"] < seal.step
    return is_in_doubt


class _Publisher:
    def __init__(
        self,
        folder: RunFolder,
        saved_in: LocalCheckpointDir,
        display: Display,
        tokenizer: LoadTokenizer,
        on_event: OnEvent,
    ) -> None:
        self._folder, self._dir = folder, saved_in
        self._display, self._tokenizer, self._on_event = display, tokenizer, on_event
        config = folder.saved_config
        self._has_audits = not config or config.guard.audit_every_steps != 0

    def publish(self, staging_dir: Path, seal: Seal) -> TrainState | None:
        """Commits a draft, unless it is incomplete or the checkpoints are better. It is safe to
        repeat."""
        if seal.step <= step_of(self._dir.latest()):
            return None
        try:
            state, base_seed = drafts.verify(staging_dir, seal)
        except CorruptCheckpoint as error:
            message = f"Step {seal.step} was saved without a driver, but {error.reason}."
            self._folder.event(seal.step, "damaged", detail=message, path=str(staging_dir))
            self._display.say(f"{message} It is not used.", "Damage")
            return None
        kept = {None, state.step, *map(step_of, self._dir.list_complete())}
        if state.eval_history.kept_step not in kept:  # The run must return to its best step.
            return None
        self._complete_logs(seal.lines)  # metrics.jsonl must have every step that a checkpoint has.
        state = replace(state, good_step=self._good_step(seal) if self._has_audits else None)
        path = replace(self._dir, base_seed=base_seed).commit(staging_dir, state)
        reason = seal.reason and f", as {seal.reason}"
        detail = f"The workers saved this step without a driver{reason}"
        self._folder.event(state.step, "checkpoint", path=str(path), detail=f"{detail}.")
        self._folder.upload()
        return state

    def roll_back(self, seal: Seal) -> None:
        """Does what a driver would have done when the guards found wrong numbers."""
        *earlier, finding = seal.lines.events
        good_step = self._good_step(seal)
        lines = replace(seal.lines, events=earlier).up_to(good_step)
        self._complete_logs(lines)
        self._log_event(finding | {"good_step": good_step})
        self._display.say(
            f"{finding['detail']} Only the steps up to {good_step} are kept.", "Corrupt"
        )
        rollback.finish_rollback(self._dir, self._folder, self._display)
        self._folder.upload()

    def checked_step(self, seal: Seal) -> int:
        """Without audits, every step before the one with wrong numbers counts as good."""
        return seal.checked_step if self._has_audits else seal.step - 1

    def _good_step(self, seal: Seal) -> int:
        return max(rollback.good_step_to_resume(self._dir, self._folder), self.checked_step(seal))

    def _log_event(self, event: Line) -> None:
        self._folder.event(**event)
        self._on_event({"time": time.time()} | event)

    def _complete_logs(self, lines: UnloggedLines) -> None:
        """Appends the lines that the logs lack. The last driver may have written the first ones."""
        folder = self._folder
        logged = set(map(identity_of_step, folder.lines(METRICS)))
        for line in lines.metrics:
            if identity_of_step(line) not in logged:
                folder.metrics(line)
        events = {(event["step"], event.get("kind")) for event in folder.lines(EVENTS)}
        for event in lines.events:
            if (event["step"], event["kind"]) not in events:
                self._log_event(event)
        answered = [line["step"] for line in folder.lines(SAMPLES)]
        for line in lines.samples:
            if (not answered or line["step"] > answered[-1]) and (tokenizer := self._tokenizer()):
                decode = tokenizer.hf_tokenizer.decode
                samples = [one | {"answer": decode(one["answer"])} for one in line["samples"]]
                folder.samples(line["step"], samples)
        folder.flush()
        folder.upload()
