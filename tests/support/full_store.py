"""A callback that makes Ray's object store refuse everything that its worker puts there."""

import ray

from orchestrator.engine import snapshotter
from tests.support.paced import Paced


def _refuse(_value):
    raise ray.exceptions.OutOfDiskError


class FullStore(Paced):
    def on_start(self, trainer):
        super().on_start(trainer)
        ray.put, snapshotter.RETRY_SECONDS = _refuse, 0
