"""Flips bits of the snapshots in Ray's object store, as faulty memory would."""

import ctypes
import threading
from contextlib import suppress

import ray
from ray.exceptions import RayError

from orchestrator.cluster.snapshots import store
from tests.support.drivers import attached

ANSWER_SECONDS = 20


def flip_bit(array, slices=()):
    """Flips the lowest bit of the first element of `array[slices]`, even in read-only memory."""
    ctypes.c_uint8.from_address(array[(*slices, ...)].ctypes.data).value ^= 1


def damage_stored(actor, step):
    """Damages each chunk that a store has of this step."""

    def damage(body):
        for chunk, arrays in body._chunks.values():
            if chunk.version.step == step:
                flip_bit(arrays[-1])

    ray.get(actor.__ray_call__.remote(damage))


def _damage_next_reads(_body, count):
    store.real_is_intact = is_intact = getattr(store, "real_is_intact", store.is_intact)
    remaining, lock, flipped = [count], threading.Lock(), {}

    def flip_and_check(array, checksums, slices):
        with lock:  # Two ranks that read one shard must not flip the same bit back.
            if remaining[0] and array.size and id(array) not in flipped:
                remaining[0] -= 1
                flipped[id(array)] = array
                flip_bit(array, slices)
        return is_intact(array, checksums, slices)

    store.is_intact = flip_and_check


def damage_next_reads(cluster, count=1, choose=lambda stores: stores):
    """Makes the chosen stores of a live run damage the next `count` shards that they are to read.

    A snapshot is soon replaced by a newer one, so a bit that was flipped at once would seldom be
    read. The next recovery or resize finds the damage. Returns how many stores will do this.
    """
    armed = 0
    with attached(cluster):
        names = [a for a in ray.util.list_named_actors(True) if "/snapshots-" in a["name"]]
        for name in choose(sorted(names, key=lambda actor: actor["name"])):
            with suppress(RayError, ValueError):  # The store may be frozen, or have just died.
                call = ray.get_actor(**name).__ray_call__.remote(_damage_next_reads, count)
                ray.get(call, timeout=ANSWER_SECONDS)
                armed += 1
    return armed
