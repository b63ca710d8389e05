"""The `stop` and `save` commands leave a request for a run's driver, and wait for the outcome."""

import time
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from orchestrator.commands.status import Run, folder_of, not_a_run, read_errors
from orchestrator.common.storage import RetryPolicy, is_url
from orchestrator.record.display import Display, short
from orchestrator.record.driver_file import DriverFile, Kind, Request
from orchestrator.record.result import RunFailed
from orchestrator.record.status import State, Status, find_driver, has_finished_since, read_status
from orchestrator.record.status_view import resume_command
from strategies import UserError

POLL_SECONDS, REMOTE_POLL_SECONDS = 0.1, 0.5
SILENT_SECONDS = 30  # A driver that has not seen a request after this long is probably frozen.
RESTART_SECONDS = 60  # A Ray job has this long to start its dead driver again.
OUTAGE_SECONDS = 300  # S3 may be down for this long while a command waits.


@dataclass(frozen=True)
class Saved:
    run_dir: Path
    state: State
    step: int
    """The step of the run's last checkpoint, or 0 if it has none."""
    checkpoint: str | None

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"run_dir": str(self.run_dir)}


def ask(kind: Kind, run: Run, display: Display) -> Saved:
    """Returns once the run has saved, or has stopped. Raises `RunFailed` if it could not."""
    if not (folder := folder_of(run)):
        raise UserError(f"Name the run to {kind} with run.dir=FOLDER. status lists the runs.")
    with read_errors(folder):
        if not read_status(folder):
            raise not_a_run(folder)
        asker = _Asker(kind, folder, display)
        try:
            step = asker.wait()
        except KeyboardInterrupt:
            if asker.request:
                display.say(f"The run has been asked, and will still {kind}.", "Note")
            raise
        status = read_status(folder)
    if not status:  # A new run that ends before its first plan removes its folder.
        display.say("The run ended before its first step, so nothing is saved.", "Stopped")
        return Saved(folder, "stopped", 0, None)
    if step is None:
        _show_ending(kind, status, display, was_asked=bool(asker.request))
        step = status.checkpoint_step or 0
    elif step:
        display.say(_describe_save(step, status), "Saved")
    else:
        display.say("No step has finished yet, so there is nothing to save.", "Saved")
    return Saved(folder, status.state, step, _path_of(step, status))


class _Asker:
    def __init__(self, kind: Kind, folder: Path, display: Display) -> None:
        self._kind, self._folder, self._display = kind, folder, display
        self._retry = RetryPolicy(is_url(str(folder)), OUTAGE_SECONDS)
        self.request: Request | None = None
        self._driver: DriverFile | None = None
        self._said: set[str] = set()
        self._heard_at = time.monotonic()

    def wait(self) -> int | None:
        """Returns the step that the driver has saved, or None once the driver has ended."""
        answer = None
        while answer is None:
            driver, is_alive = self._retry.call(lambda: find_driver(self._folder))
            if self._has_ended(driver, is_alive):
                break
            if driver and is_alive:
                answer = self._talk_to(driver)
            elif is_alive and not self.request and self._is_silent:
                raise RunFailed(
                    f"The driver of {short(self._folder)} takes no requests, so it is probably of "
                    "an earlier release. Send it SIGTERM to make it save and stop."
                )
            if answer is None:
                time.sleep(REMOTE_POLL_SECONDS if self._retry.is_remote else POLL_SECONDS)
        self._remove_request()
        if isinstance(answer, str):
            raise RunFailed(answer)
        return answer

    @property
    def _is_silent(self) -> bool:
        return time.monotonic() - self._heard_at > SILENT_SECONDS

    def _has_ended(self, driver: DriverFile | None, is_alive: bool) -> bool:
        """Only a driver that a Ray job has restarted is asked again. A resume is left alone."""
        first = self._driver = self._driver or driver
        if not is_alive:
            if not (driver and driver.is_job and time.time() - driver.time < RESTART_SECONDS):
                return True
            self._say_once("Its driver has died, and its Ray job may start another.", "Waiting")
        elif first and driver and driver.id != first.id:
            if self.request and has_finished_since(self._folder, first.started_at):
                return True
            if not (first.is_job and driver.is_job):
                raise RunFailed(
                    f"Another driver has taken {short(self._folder)} over, and it has not been "
                    f"asked to {self._kind}. To ask it, run this command again."
                )
            self._driver = driver
        return False

    def _talk_to(self, driver: DriverFile) -> int | str | None:
        """Asks this driver if it has not been asked yet, and returns its answer if it has one."""
        if not self.request or self.request.driver != driver.id:
            self._remove_request()
            request = Request.new(self._kind, driver)
            (self._folder / request.file_name).write_bytes(b"")
            self.request, self._heard_at = request, time.monotonic()
            what = "save and stop" if self._kind == "stop" else "save"
            self._display.say(f"process {driver.pid} on {driver.host} to {what}", "Asked")
        if self.request.id not in driver.answers and self._is_silent:
            self._say_once("The driver has not seen the request. It may be frozen.", "Waiting")
        answer = driver.answers.get(self.request.id)
        if driver.waiting and answer is None:
            self._say_once(driver.waiting, "Waiting")
        return answer

    def _remove_request(self) -> None:
        if self.request:
            with suppress(Exception):  # The driver removes what is left.
                (self._folder / self.request.file_name).unlink()

    def _say_once(self, text: str, topic: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self._display.say(text, topic)


def _show_ending(kind: Kind, status: Status, display: Display, *, was_asked: bool) -> None:
    """Says how the run has ended. Raises if it has not ended as the command asked."""
    step, name = status.checkpoint_step or 0, short(status.run_dir)
    kept = f"Its last checkpoint has step {step:,}." if step else "It has no checkpoint."
    if status.state == "dead":
        raise RunFailed(
            f"The driver of {name} has died, so nothing can {kind} the run. {kept} Its workers "
            "may still be training, or may have saved a later step. They free their GPUs by "
            f"themselves. To go on from their last step: {resume_command(status)}"
        )
    if status.state == "failed" and (was_asked or (kind == "save" and step < status.step)):
        reason = f"\n{status.detail}" if status.detail else ""
        raise RunFailed(f"The run in {name} has failed at step {status.step:,}. {kept}{reason}")
    lines = [_describe_save(step, status) if step else "No step is saved."]
    if step < status.step:
        lines.append(f"The steps after it, up to step {status.step:,}, are not saved.")
    if not was_asked:
        lines.insert(0, "The run had ended already.")
    if status.state in ("stopped", "failed"):
        lines.append(f"Resume: {resume_command(status)}")
    is_resumed = status.state in ("running", "waiting")
    display.say("\n".join(lines), "Stopped" if is_resumed else status.state.capitalize())


def _describe_save(step: int, status: Status) -> str:
    path = _path_of(step, status)
    where = f" in {path if is_url(path) else short(Path(path))}" if path else ""
    return f"Step {step:,} is saved{where}."


def _path_of(step: int, status: Status) -> str | None:
    return status.checkpoint if status.checkpoint_step == step else None
