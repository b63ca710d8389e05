"""Delays the warm-up of each worker that imports this module, so that a test can interrupt it."""

import sys
import time

SECONDS = 2


class _DelayWarmUp:
    def find_spec(self, name, *_):
        if name == "orchestrator.engine.warmup":
            time.sleep(SECONDS)


sys.meta_path.insert(0, _DelayWarmUp())
