"""A loss that makes Ray's object store refuse everything that its worker puts there."""

import ray

from orchestrator.engine import snapshots
from tests.support import paced


def _refuse(_value):
    raise ray.exceptions.OutOfDiskError


def loss(logits, labels):
    if ray.is_initialized() and ray.get_runtime_context().get_actor_id():
        ray.put, snapshots.RETRY_SECONDS = _refuse, 0
    return paced.loss(logits, labels)
