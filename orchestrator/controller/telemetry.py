"""This module updates the HTML report, the trackers, the Prometheus metrics and the copy in S3.

If any of them fails, the user is warned and the run goes on.
"""

import threading
import time
from collections.abc import Callable
from typing import Any

from orchestrator.cluster.metrics import PrometheusMetrics
from orchestrator.config.schema import Config
from orchestrator.controller.upload_queue import UploadQueue
from orchestrator.record.folder import RunFolder
from orchestrator.record.report import REFRESH_SECONDS, write_report
from orchestrator.record.trackers import Trackers

MAX_REPORT_TIME_SHARE = 0.03  # A slow report is refreshed less often, to take this share of time.


class Telemetry:
    def __init__(
        self, config: Config, folder: RunFolder, uploads: UploadQueue, warn: Callable[[str], None]
    ) -> None:
        self._folder, self._uploads, self._warn = folder, uploads, warn
        self._prometheus = PrometheusMetrics(folder.uri.name)
        self._trackers = Trackers(config, folder.path, folder.run_id, folder.uri.name, warn)
        self._started_at = time.monotonic()
        self._max_step, self._useful_seconds, self._recoveries = 0, 0.0, 0
        self._refresh_seconds: float = REFRESH_SECONDS
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._refresh, daemon=True)
        self._thread.start()

    def restored(self, step: int, *, after_failure: bool) -> None:
        if after_failure:
            self._recoveries += 1
        self._trackers.call("resume_from", step)

    def evaluated_at_start(self, losses: dict[str, Any]) -> None:
        self._trackers.call("log", {"step": 0, "time": time.time(), **losses})
        self._prometheus.set(losses)

    def stepped(self, metrics: dict[str, Any], mfu: float) -> None:
        self._trackers.call("log", metrics)
        if metrics["step"] > self._max_step:  # A step that is redone adds nothing to the goodput.
            self._max_step = metrics["step"]
            self._useful_seconds += metrics["step_seconds"]
        goodput = self._useful_seconds / (time.monotonic() - self._started_at)
        extra = {"goodput": goodput, "mfu": mfu, "recoveries": self._recoveries}
        self._prometheus.set(metrics | extra)

    def paused(self) -> None:
        self._prometheus.set({"gpus": 0, "tokens_per_second": 0, "mfu": 0})

    def close(self) -> None:
        self._done.set()
        self._thread.join()
        self._write_report()
        self._trackers.close()

    def _refresh(self) -> None:
        while not self._done.wait(self._refresh_seconds):
            started = time.monotonic()
            self._write_report()
            seconds = time.monotonic() - started
            self._refresh_seconds = max(REFRESH_SECONDS, seconds / MAX_REPORT_TIME_SHARE)
            if self._uploads.is_idle and not self._uploads.error:
                self._uploads.add(self._folder.upload)

    def _write_report(self) -> None:
        try:
            write_report(self._folder, refresh_seconds=self._refresh_seconds)
        except Exception as error:
            self._warn(f"The report could not be written: {error}")
