"""This module posts a run's main events to `log.webhook`. No failure of it reaches the run.

The URL is a secret, and a library's error may quote it. So no message here has an error's text.
"""

import base64
import json
import os
import ssl
import threading
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any
from urllib.error import HTTPError, URLError
from urllib.parse import unquote, urlsplit

from orchestrator.common.secrets import HIDDEN, hide_secrets
from orchestrator.common.storage import RetryPolicy
from orchestrator.record.claim import TakenOver
from orchestrator.record.display import Display, name_of_run
from orchestrator.record.logs import Line

KINDS = ("finish", "corruption", "waiting")
TIMEOUT_SECONDS, RETRY_SECONDS = 10, 60
ORDER_SECONDS = 2  # An event waits this long for the one before it, so they arrive in order.
CLOSING_SECONDS = 5
MAX_PENDING, MAX_DETAIL_CHARACTERS = 16, 1500


class _Refused(Exception):
    """The server has given an answer that another attempt would get too."""


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *_: Any) -> None:
        """urllib would follow with a GET, which loses the event."""


class Webhook:
    def __init__(self, url: str | None) -> None:
        """`url` may be `HIDDEN`, which is what a resumed run finds in its config.yaml."""
        self._url = url
        self.warn: Callable[[str], None] = partial(Display().say, topic="Warning")
        self._run_dir: Path | None = None
        self._finish: Line | None = None
        self._step, self._has_warned = 0, False
        self._threads: list[threading.Thread] = []

    @contextmanager
    def sending(self) -> Iterator[None]:
        """Posts `finish` after the block, when the results are uploaded and the lock is free."""
        ending: Line = {"status": "stopped"}
        try:
            yield
        except TakenOver:
            self._run_dir = None  # The run goes on under another driver, so it has not ended.
            raise
        except Exception as error:
            ending = {"status": "failed", "detail": hide_secrets(str(error))}
            if self._finish and self._finish["status"] != "failed":  # The last upload has failed.
                self._step, self._finish = self._finish["step"], None
            raise
        finally:
            self._close(ending)

    def follow(self, run_dir: Path) -> None:
        """Names the run. A command that ends before this call, as a second driver does, is mute."""
        self._run_dir = run_dir
        if self._url == HIDDEN:
            self.warn("A run does not save the URL of log.webhook. Give it again to get events.")

    def on_event(self, event: Line) -> None:
        self._step = event["step"]
        self._threads = [thread for thread in self._threads if thread.is_alive()]
        if event["kind"] == "finish":
            self._finish = event
        elif event["kind"] in KINDS and len(self._threads) < MAX_PENDING:
            self._start(event)

    def _close(self, ending: Line) -> None:
        """A command that ends before its first plan logs no `finish`, so one is made for it."""
        self.warn = partial(Display().say, topic="Warning")  # The run's log is closed.
        made = {"time": time.time(), "step": self._step, "kind": "finish"} | ending
        if thread := self._start(self._finish or made):
            thread.join(CLOSING_SECONDS)
            if thread.is_alive():
                self._warn_once(f"it did not take the last event within {CLOSING_SECONDS} s")
        self._url = None  # This ends the retries.

    def _start(self, event: Line) -> threading.Thread | None:
        if not self._url or self._url == HIDDEN or not self._run_dir:
            return None
        arguments = self._url, _payload(event, self._run_dir), self._threads[-1:]
        thread = threading.Thread(target=self._deliver, args=arguments, daemon=True)
        thread.start()
        self._threads = [*self._threads, thread]
        return thread

    def _deliver(self, url: str, payload: Line, earlier: list[threading.Thread]) -> None:
        def sleep(seconds: float) -> bool:
            time.sleep(seconds)
            return not self._url

        while earlier:
            earlier.pop().join(ORDER_SECONDS)
        errors: list[Exception] = []
        try:
            retry = RetryPolicy(is_remote=True, timeout_s=RETRY_SECONDS)
            retry.call(partial(_post, url, payload), sleep, errors.append)
        except Exception as error:
            is_timeout = errors and not isinstance(error, _Refused)
            self._warn_once(_reason(errors[-1] if is_timeout else error))

    def _warn_once(self, reason: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            with suppress(Exception):
                self.warn(f"log.webhook has missed an event, because {reason}.")


def _post(url: str, payload: Line) -> None:
    parts, headers = urlsplit(url), {"Content-Type": "application/json"}
    headers["User-Agent"] = "orchestrator"  # Some services refuse urllib's own.
    if parts.username is not None:  # urllib would take the login for a part of the host's name.
        login = unquote(f"{parts.username}:{parts.password or ''}")
        headers["Authorization"] = f"Basic {base64.b64encode(login.encode()).decode()}"
        url = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
    request = urllib.request.Request(url, json.dumps(payload).encode(), headers)
    try:
        urllib.request.build_opener(_NoRedirects).open(request, timeout=TIMEOUT_SECONDS).close()
    except HTTPError as error:
        error.close()
        if error.code < 500 and error.code not in (408, 429):
            raise _Refused(_reason(error)) from None
        raise


def _reason(error: BaseException | str) -> str:
    match error:
        case _Refused():
            return str(error)
        case HTTPError():
            return f"it answered with the status {error.code}"
        case URLError():
            return _reason(error.reason)
        case ssl.SSLError():
            return "its certificate or its TLS connection is not valid"
        case TimeoutError():
            return "it did not answer"
        case OSError(errno=int(number)):
            cause = os.strerror(number) if number > 0 else "its host is unknown"
            return f"it cannot be reached ({cause})"
    return "its answer is not HTTP"


def _payload(event: Line, run_dir: Path) -> Line:
    name, step, detail = name_of_run(run_dir), event["step"], event.get("detail") or ""
    if len(detail) > MAX_DETAIL_CHARACTERS:  # Chat services refuse a long text.
        half = MAX_DETAIL_CHARACTERS // 2
        detail = f"{detail[:half]} ... {detail[-half:]}"
    phrases = {"done": "is done", "stopped": "has stopped", "failed": "has failed"}
    phrases |= {"waiting": "is waiting", "corruption": "has computed wrong numbers"}
    phrase = phrases[event["status"] if event["kind"] == "finish" else event["kind"]]
    text = f"The run {name} {phrase}{f' at step {step:,}' if step else ''}. {detail}".strip()
    return {"text": text, "run": name, "run_dir": str(run_dir)} | event
