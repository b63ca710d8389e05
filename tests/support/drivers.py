"""Whole runs through the command line, watched through their run folders."""

import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import psutil

PATIENCE = 600


def wait_until(condition, what, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return found


def lines_of(path):
    text = path.read_text() if path.exists() else ""
    return [json.loads(line) for line in text.splitlines(keepends=True) if line.endswith("\n")]


def events(folder, kind):
    return [event for event in lines_of(folder / "events.jsonl") if event["kind"] == kind]


def curve(folder):
    """If a step was redone, its last line counts."""
    by_step = {line["step"]: line for line in lines_of(folder / "metrics.jsonl")}
    return [by_step[step] for step in sorted(by_step)]


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Driver:
    def __init__(self, folder, process, log):
        self.folder, self.process, self._log = folder, process, log

    @property
    def output(self):
        return self._log.read_text()

    def until(self, condition, what):
        def check():
            ended = self.process.poll() is not None
            found = condition()
            assert found or not ended, f"it ended before {what}:\n{self.output}"
            return found

        return wait_until(check, what)

    def event(self, kind, number=1):
        later = self.until(lambda: events(self.folder, kind)[number - 1 :], f"{kind} {number}")
        return later[0]

    def step(self, number):
        self.until(lambda: len(curve(self.folder)) >= number, f"step {number}")

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def ends_with(self, status):
        assert self.process.wait(PATIENCE) == status, self.output
        assert "Traceback" not in self.output and "Warning" not in self.output, self.output


@contextmanager
def driver(folder, *overrides, env=None, prefix=(), command="train"):
    log = folder.with_name(f"{folder.name}-{time.monotonic_ns()}.log")
    words = [
        *prefix,
        sys.executable,
        "-m",
        "orchestrator",
        command,
        f"run.dir={folder}",
        *overrides,
    ]
    with log.open("w") as output:
        process = subprocess.Popen(
            words,
            env={k: v for k, v in os.environ.items() if not k.startswith("RAY_")} | (env or {}),
            cwd=folder.parent,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        yield Driver(folder, process, log)
    finally:
        process.kill()
        process.wait()
