"""The pytest process: it collects the engine's tests, and runs each one that it is asked for."""

import os
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from benchmarks.gpu.options import Options
from benchmarks.gpu.results import Record
from tests.support.without_ray import run_engine_tests


def serve(pipe: Connection, folder: Path, options: Options) -> None:
    if options.rehearse:  # Spawning is slow, so only the first test does it as on a GPU.
        os.environ["SPAWN_RANKS"] = "1"
    arguments = ["-v", "--tb=short", "-p", "no:cacheprovider", f"--basetemp={folder}/tests"]
    arguments += ["-o", "python_files=test_*.py gpu_*.py"]
    # A rank outlives the test that started it, so its output must go straight to the log.
    run_engine_tests([*arguments, "--capture=no"], [_Plugin(pipe)])


class _Plugin:
    def __init__(self, pipe: Connection) -> None:
        self._pipe = pipe
        self._record: Record = {}

    def pytest_collectreport(self, report: Any) -> None:
        if not report.passed:  # pytest would say why only at its end, which never comes.
            print(report.nodeid, report.longreprtext, flush=True)

    def pytest_runtestloop(self, session: Any) -> None:
        items = {item.nodeid.removeprefix("tests/engine/"): item for item in session.items}
        while True:
            name = self._pipe.recv()
            self._pipe.send(self._run(items[name]) if name else {"names": list(items)})

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.failed:
            crash = getattr(report.longrepr, "reprcrash", None)
            self._record |= {"note": crash.message if crash else "", "error": report.longreprtext}
        elif report.skipped and isinstance(report.longrepr, tuple):
            self._record["note"] = report.longrepr[2].removeprefix("Skipped: ")
        if report.when == "call" or not report.passed:
            self._record["outcome"] = report.outcome

    def _run(self, item: Any) -> Record:
        from tests.support import ranks  # pytest must be the first to import it.

        self._record, started = {}, time.monotonic()
        ranks.HISTORY.clear()
        ranks.DROPPED.clear()
        # With the session as the next item, the session's fixtures are kept.
        item.ihook.pytest_runtest_protocol(item=item, nextitem=item.session)
        os.environ.pop("SPAWN_RANKS", None)
        return self._record | {
            "ranks": list(dict.fromkeys(f"{count} {how}" for count, how in ranks.HISTORY)),
            "dropped": dict(ranks.DROPPED),
            "seconds": time.monotonic() - started,
        }
