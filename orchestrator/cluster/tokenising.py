"""Encoding batches on every CPU of a cluster. Only the driver sees the files and the cache."""

from collections.abc import Iterable, Iterator

import ray
from ray.exceptions import RayError, RayTaskError

from orchestrator.data.encoder import Encoded, Encoder
from orchestrator.data.pool import ahead, on_all_cores
from orchestrator.data.rows import Record
from orchestrator.record.result import RunFailed
from strategies import UserError

MOST_IN_FLIGHT = 256


def on_the_cluster(encoder: Encoder, batches: Iterable[list[Record]]) -> Iterator[Encoded]:
    """Ray does a batch again if its node is lost."""
    if not (cpus := int(ray.available_resources().get("CPU", 0))):
        yield from on_all_cores(encoder, batches)
        return
    shared = ray.put(encoder)
    try:
        calls = (_encode.remote(shared, batch) for batch in batches)
        yield from map(ray.get, ahead(calls, min(2 * cpus, MOST_IN_FLIGHT)))
    except RayError as error:
        if isinstance(error, RayTaskError) and isinstance(error.cause, UserError):
            raise error.cause from None
        raise RunFailed(f"Tokenising on the cluster failed: {error}") from None


@ray.remote
def _encode(encoder: Encoder, batch: list[Record]) -> Encoded:
    return encoder(batch)
