"""Runs a part that consists of engine tests, with pytest in a child process."""

import re
import time
from collections.abc import Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from benchmarks.gpu.child import Child
from benchmarks.gpu.options import Options
from benchmarks.gpu.results import FAILED, Record, Results, print_header, shown
from tests.engine.without_ray import run_engine_tests

LONGEST_WAIT_SECONDS = 150
"""Ranks that hang leave the rest of the part's time to the other tests."""


def run_tests(patterns: Sequence[str], options: Options, results: Results, deadline: float) -> None:
    def report(record: Record) -> None:
        results.case(record, [record.get("ranks", ""), shown(record.get("seconds"), ".0f")])

    print_header("Test", "Ranks", "Seconds", "Outcome")
    child = Child(results.log, f"{__name__}:_run_pytest", patterns, options)
    waiting = {"pytest": None}
    try:
        for message in child.messages(deadline):
            if "selected" in message:
                waiting = dict.fromkeys(message["selected"])
            else:
                waiting.pop(message["case"], None)
                report(message)
    finally:
        child.kill()
    for case in waiting:
        report({"case": case} | (child.failure or {"outcome": FAILED, "note": "See log.txt."}))


def select(names: Sequence[str], patterns: Sequence[str]) -> tuple[list[str], list[str]]:
    """Returns the names that match, in the patterns' order, and the patterns that match none."""
    found = {pattern: [name for name in names if re.search(pattern, name)] for pattern in patterns}
    matching = dict.fromkeys(name for some in found.values() for name in some)
    return list(matching), [pattern for pattern in patterns if not found[pattern]]


def _run_pytest(pipe: Connection, folder: Path, patterns: Sequence[str], options: Options) -> None:
    arguments = ["-v", "--tb=short", "--continue-on-collection-errors", "-p", "no:cacheprovider"]
    # A rank outlives the test that started it, so its output must go straight to the log.
    arguments += ["--capture=no", f"--basetemp={folder}/tests"]
    run_engine_tests(arguments, [_Plugin(pipe, patterns, options)])


class _Plugin:
    """Selects the part's tests, and sends each result to the command as soon as it is known."""

    def __init__(self, pipe: Connection, patterns: Sequence[str], options: Options) -> None:
        self._send, self._patterns, self._options = pipe.send, patterns, options
        self._record: Record = {}
        self._started = 0.0

    def pytest_collectreport(self, report: Any) -> None:
        if not report.passed:  # pytest would say why only at its end, which may never come
            print(report.nodeid, report.longreprtext, flush=True)

    def pytest_collection_modifyitems(self, items: list[Any]) -> None:
        from tests.support import ranks

        ranks.LONGEST_TIMEOUT = LONGEST_WAIT_SECONDS
        by_name = {_name(item.nodeid): item for item in items}
        names, unmatched = select(list(by_name), self._patterns)
        names = list(filter(self._options.selects, names))
        if self._options.rehearse and not self._options.only:
            names = names[:1]  # spawning the ranks of every test would take a CPU an hour
        items[:] = [by_name[name] for name in names]
        self._send({"selected": names})
        for pattern in filter(self._options.selects, unmatched):
            note = "No such test was collected. See log.txt."
            self._send({"case": pattern, "outcome": FAILED, "note": note})

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._record, self._started = {"case": _name(nodeid)}, time.monotonic()

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.failed:
            crash = getattr(report.longrepr, "reprcrash", None)
            self._record |= {"note": crash.message if crash else "", "error": report.longreprtext}
        elif report.skipped and isinstance(report.longrepr, tuple):
            self._record["note"] = report.longrepr[2].removeprefix("Skipped: ")
        if report.when == "call" or not report.passed:
            self._record["outcome"] = report.outcome

    def pytest_runtest_logfinish(self) -> None:
        from tests.support.ranks import HISTORY

        ranks = dict.fromkeys(f"{count} {placement}" for count, placement in HISTORY)
        HISTORY.clear()
        seconds = time.monotonic() - self._started
        self._send(self._record | {"ranks": ", ".join(ranks), "seconds": seconds})


def _name(nodeid: str) -> str:
    return nodeid.removeprefix("tests/engine/")
