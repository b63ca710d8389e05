"""Those who watch a run from outside: the report, the trackers, Ray's metrics and the mirror.

The run goes on whatever becomes of them.
"""

import threading
import time
from collections.abc import Callable
from typing import Any

from orchestrator.cluster.gauges import Gauges
from orchestrator.config.schema import Config
from orchestrator.control.errands import Errands
from orchestrator.record.folder import RunFolder
from orchestrator.record.report import write_report
from orchestrator.record.trackers import Trackers

REFRESH_SECONDS = 10
SHARE_OF_TIME = 0.03
"""That the driver spends on the report of a long run."""


class Audience:
    def __init__(
        self, config: Config, folder: RunFolder, errands: Errands, failed: Callable[[str], None]
    ) -> None:
        self._folder, self._errands, self._failed = folder, errands, failed
        self._gauges = Gauges(folder.home.name)
        self._trackers = Trackers(config, folder.path, folder.run_id, folder.home.name, failed)
        self._began = time.monotonic()
        self._furthest, self._kept_seconds, self._recoveries = 0, 0.0, 0
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._refresh, daemon=True)
        self._thread.start()

    def restored(self, step: int, *, after_a_failure: bool) -> None:
        self._recoveries += after_a_failure
        self._trackers.tell("go_on_from", step)

    def stepped(self, metrics: dict[str, Any], mfu: float) -> None:
        self._trackers.tell("log", metrics)
        self._kept_seconds += metrics["step_seconds"] * (metrics["step"] > self._furthest)
        self._furthest = max(self._furthest, metrics["step"])
        figures = {"goodput": self._kept_seconds / (time.monotonic() - self._began), "mfu": mfu}
        self._gauges.set(metrics | figures | {"recoveries": self._recoveries})

    def paused(self) -> None:
        self._gauges.set({"gpus": 0, "tokens_per_second": 0, "mfu": 0})

    def close(self) -> None:
        self._done.set()
        self._thread.join()
        self._report()
        self._trackers.close()

    def _refresh(self) -> None:
        took = 0.0
        while not self._done.wait(max(REFRESH_SECONDS, took / SHARE_OF_TIME)):
            started = time.monotonic()
            self._report()
            took = time.monotonic() - started
            if self._errands.is_idle and not self._errands.has_failed:
                self._errands.add(self._folder.send)

    def _report(self) -> None:
        try:
            write_report(self._folder)
        except Exception as error:
            self._failed(f"The report could not be written: {error}")
