"""Flips bits of the snapshots in Ray's object store, as faulty memory would."""

import ctypes
import threading
from contextlib import suppress

import ray
from ray.exceptions import RayError

from orchestrator.state.snapshot_checksums import BLOCK_BYTES
from tests.support.drivers import attached

ANSWER_SECONDS = 20


def flip_bit(array, byte=0):
    """Flips the lowest bit of one byte of the array, even in read-only memory."""
    ctypes.c_uint8.from_address(array.ctypes.data + byte).value ^= 1


def damage_stored(actor, step):
    """Damages each chunk that a store has of this step."""

    def damage(body):
        for chunk, arrays in body._chunks.values():
            if chunk.version.step == step:
                flip_bit(arrays[-1])

    ray.get(actor.__ray_call__.remote(damage))


class _DamagingChecksums(dict):
    """This replaces a store's checksums, which every reader asks for before it reads a chunk."""

    def __init__(self, body, count):
        super().__init__(body._checksums)
        self._body, self._count, self._lock = body, count, threading.Lock()
        self._flipped = getattr(body._checksums, "_flipped", set())

    def __getitem__(self, name):
        with self._lock:  # A second reader must not flip the same bits back.
            if self._count and name not in self._flipped:
                self._count -= 1
                self._flipped.add(name)
                for array in self._body._chunks[name][1]:  # The reader may want any of the rows.
                    for byte in range(0, array.nbytes, BLOCK_BYTES):
                        flip_bit(array, byte)
        return super().__getitem__(name)


def _damage_next_reads(body, count):
    # A chunk that arrives meanwhile has its checksums in the old dictionary.
    before, body._checksums = body._checksums, _DamagingChecksums(body, count)
    body._checksums.update(before)


def damage_next_reads(cluster, count=1, choose=lambda stores: stores):
    """Makes the chosen stores of a live run damage the next `count` chunks that are read.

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
