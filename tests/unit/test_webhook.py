"""`log.webhook` gets the main events, cannot harm the run, and stays a secret."""

import base64
import socket
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest

from orchestrator import RunFailed, load_config
from orchestrator.cli.main import main
from orchestrator.common import storage
from orchestrator.config.resume import unsaved_overrides
from orchestrator.record import webhook as module
from orchestrator.record.claim import TakenOver
from orchestrator.record.folder import RunFolder
from orchestrator.record.report import write_report
from orchestrator.record.webhook import Webhook
from tests.support.cli import user_folder  # noqa: F401
from tests.support.hooks import accept, answer, hook
from tests.support.web import SECRET

pytestmark = pytest.mark.usefixtures("user_folder")
URL = f"http://127.0.0.1:9/{SECRET}"


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(storage, "FIRST_BACKOFF_SECONDS", 0.01)
    monkeypatch.setattr(module, "CLOSING_SECONDS", 60)


@contextmanager
def following(url):
    """Yields a function that logs an event at step 1,200."""
    webhook = Webhook(url)
    with webhook.sending():
        webhook.follow(Path("/runs/sweep/3"))
        yield lambda kind, **more: webhook.on_event({"time": 1, "step": 1200, "kind": kind} | more)


def test_it_gets_three_kinds_of_event_and_finish_comes_after_the_run(capsys):
    with hook() as server, following(server.url) as log:
        log("plan")
        log("waiting", detail="It needs 8 GPUs.")
        log("checkpoint")
        log("corruption", detail="x" * 10_000, node="a", pid=7)
        log("finish", status="done", best_step=5)
        assert "finish" not in [event["kind"] for event in server.events]
    by_kind = {event["kind"]: event for event in server.events}
    assert len(server.events) == len(by_kind) == 3
    assert (
        by_kind["waiting"]["text"] == "The run sweep/3 is waiting at step 1,200. It needs 8 GPUs."
    )
    assert len(by_kind["corruption"]["text"]) < 2000 and by_kind["corruption"]["pid"] == 7
    names = {"run": "sweep/3", "run_dir": "/runs/sweep/3"}
    event = {"time": 1, "step": 1200, "kind": "finish", "status": "done", "best_step": 5}
    assert by_kind["finish"] == names | event | {"text": "The run sweep/3 is done at step 1,200."}
    assert server.requests[0].headers["Content-Type"] == "application/json"
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize("was_done", [False, True])
def test_a_failure_that_the_log_lacks_is_sent_with_its_reason(was_done):
    with hook() as server, pytest.raises(RunFailed), following(server.url) as log:
        if was_done:
            log("finish", status="done")
        raise RunFailed("Cannot read https://host/a?token=abc.")
    ((event,),) = [server.events]
    assert (event["status"], event["step"]) == ("failed", 1200 if was_done else 0)
    assert event["text"].endswith(". Cannot read https://host/a?token=***.")


def test_a_command_that_never_held_the_run_sends_nothing():
    with hook() as server, pytest.raises(RunFailed), Webhook(server.url).sending():
        raise RunFailed("Another driver has it.")
    assert server.events == []


def test_a_driver_that_another_has_replaced_does_not_report_the_run_as_failed():
    with hook() as server, pytest.raises(TakenOver), following(server.url):
        raise TakenOver("run")
    assert server.events == []


def test_a_login_becomes_a_header_and_a_busy_server_is_tried_again(capsys):
    statuses = [503, 429, 204]
    with hook(lambda request: answer(request, statuses.pop(0))) as server:
        with following(server.url.replace("//", "//me:p%40ss@") + "?a=b"):
            pass
        assert [request.path for request in server.requests] == [f"/services/{SECRET}?a=b"] * 3
    login = server.requests[0].headers["Authorization"].removeprefix("Basic ")
    assert base64.b64decode(login) == b"me:p@ss"
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(
    ("respond", "reason"),
    [
        (lambda request: answer(request, 404), "it answered with the status 404"),
        (lambda request: answer(request, 500), "it answered with the status 500"),
        (lambda request: answer(request, 302, Location="/b"), "it answered with the status 302"),
        (lambda request: request.wfile.write(f"{request.path}\r\n".encode()), "is not HTTP"),
        (lambda request: None, "is not HTTP"),
    ],
)
def test_a_bad_answer_gives_one_warning_without_the_url(respond, reason, monkeypatch, capsys):
    monkeypatch.setattr(module, "RETRY_SECONDS", 0.02)
    with hook(respond) as server, following(server.url) as log:
        log("waiting")
    (line,) = capsys.readouterr().out.splitlines()
    assert reason in line and SECRET not in line and "127.0.0.1" not in line
    assert {request.command for request in server.requests} == {"POST"}


def test_a_closed_port_and_a_server_without_tls_give_a_warning(monkeypatch, capsys):
    monkeypatch.setattr(module, "RETRY_SECONDS", 0)
    with hook() as server, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with following(f"http://127.0.0.1:{closed.getsockname()[1]}/{SECRET}"):
            pass
        assert "cannot be reached (Connection refused)" in capsys.readouterr().out
        with following(server.url.replace("http:", "https:")):
            pass
        assert "log.webhook has missed an event" in capsys.readouterr().out


def test_a_server_that_never_answers_holds_up_nothing_and_piles_up_no_threads(monkeypatch, capsys):
    monkeypatch.setattr(module, "CLOSING_SECONDS", 0.05)
    monkeypatch.setattr(module, "TIMEOUT_SECONDS", 600)
    monkeypatch.setattr(module, "ORDER_SECONDS", 0)
    released = threading.Event()
    with hook(lambda request: released.wait() and accept(request)) as server:
        with following(server.url) as log:
            for _ in range(200):
                log("waiting")
        senders = [thread for thread in threading.enumerate() if "_deliver" in thread.name]
        released.set()
        for thread in senders:
            thread.join()
    kinds = [event["kind"] for event in server.events]
    assert kinds.count("finish") == 1 and len(kinds) == module.MAX_PENDING + 1
    assert "did not take the last event" in capsys.readouterr().out


@pytest.mark.parametrize(
    "url",
    [
        *(f"hooks.example/{SECRET}", f"file:///{SECRET}", f"https:///{SECRET}", f"[{URL},{URL}]"),
        *(f"http://h:port/{SECRET}", f"http://[::1/{SECRET}", f"{URL} b", f"{URL}é"),
        f"http://a..b/{SECRET}",
    ],
)
def test_a_bad_url_is_refused_and_not_shown(url, capsys):
    assert main(["--cfg", "job", f"log.webhook={url}"]) == 2
    error = capsys.readouterr().err
    assert error.startswith("Error: log.webhook must be") and SECRET not in error


@pytest.mark.parametrize(
    "words",
    [
        ["--cfg", "job", f"log.webhook={URL}"],
        ["--cfg", "job", f"log.webhok={URL}"],
        ["--cfg", "job", f"--log.webhook={URL}"],
        ["--cfg", "job", f"log.webhook={URL}${{missing}}"],
        ["--cfg", "job", f"log.webhook='{URL}"],
        ["--multirun", "report", "train.seed=1,2", f"log.webhook={URL}"],
    ],
)
def test_the_command_line_never_prints_the_url(words, capsys):
    main(words)
    printed = "".join(capsys.readouterr())
    assert "log.webho" in printed or "webhook: '***'" in printed
    assert SECRET not in printed


def test_the_url_is_not_saved_and_a_resume_says_so(capsys):
    config = load_config(["run.dir=run", f"log.webhook={URL}"])
    with RunFolder.open("run") as folder:
        folder.begin(config)
        write_report(folder)
    assert not [file for file in Path("run").iterdir() if SECRET in file.read_text()]
    assert unsaved_overrides(config) == ["log.webhook=***"]

    with following(load_config(["run.dir=run"]).log.webhook):
        assert "Give it again" in capsys.readouterr().out
    assert load_config(["run.dir=run", f"log.webhook={URL}"]).log.webhook == URL
    assert load_config(["run.dir=run", "log.webhook=null"]).log.webhook is None
