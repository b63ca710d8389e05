"""This module tokenises on every CPU of a cluster. Only the driver reads and writes files."""

from collections.abc import Iterable, Iterator

import ray
from ray.exceptions import RayError, RayTaskError

from orchestrator.data.encoder import Encoded, Encoder
from orchestrator.data.records.rows import Record
from orchestrator.data.tokens.pool import on_all_cores, prefetch
from orchestrator.record.result import RunFailed
from strategies import UserError

MAX_IN_FLIGHT = 256


def encode_on_cluster(encoder: Encoder, batches: Iterable[list[Record]]) -> Iterator[Encoded]:
    """Yields the encoded batches in order. Ray retries a batch whose node is lost."""
    if not (cpus := int(ray.available_resources().get("CPU", 0))):
        yield from on_all_cores(encoder, batches)
        return
    shared = ray.put(encoder)
    try:
        calls = (_encode.remote(shared, batch) for batch in batches)
        yield from map(ray.get, prefetch(calls, min(2 * cpus, MAX_IN_FLIGHT)))
    except RayError as error:
        if isinstance(error, RayTaskError) and isinstance(error.cause, UserError):
            raise error.cause from None
        raise RunFailed(f"Tokenising on the cluster failed: {error}") from None


@ray.remote
def _encode(encoder: Encoder, batch: list[Record]) -> Encoded:
    return encoder(batch)
