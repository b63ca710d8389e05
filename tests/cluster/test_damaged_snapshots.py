"""Bits are flipped in the snapshots of real stores. None of them reaches a rank or a checkpoint."""

import os
import signal
from functools import partial
from unittest.mock import patch

import pytest
import ray
import torch

from orchestrator.cluster.actors import on_node
from orchestrator.cluster.embedded import EmbeddedCluster
from orchestrator.cluster.snapshots import reader, recovery, store
from orchestrator.cluster.worker_pool import WorkerPool
from orchestrator.protocol.errors import SnapshotDamaged
from orchestrator.state.manifest import TrainState
from orchestrator.state.shards import TensorShard
from orchestrator.state.snapshot import Snapshot, array_of
from orchestrator.state.snapshot_index import SnapshotChunk, SnapshotVersion
from tests.support.damaged_snapshots import damage_next_reads, damage_stored
from tests.support.drivers import attached, events, wait_until

TIMEOUT_S = 120


@pytest.fixture(scope="module")
def cluster():
    with EmbeddedCluster() as cluster:
        cluster.nodes = [cluster.add_node(2), cluster.add_node(1)]
        yield cluster


def state_of(step):
    values = torch.randn(4, 200, 300, generator=torch.Generator().manual_seed(step))
    return [TensorShard.whole(f"model.{n}", tensor) for n, tensor in enumerate(values)]


@ray.remote
class Rank:
    def send(self, stores, step):
        shards, version = state_of(step), SnapshotVersion(step, 0)
        metadata = tuple(shard.metadata for shard in shards)
        chunk = SnapshotChunk(str(step), version, metadata, TrainState(step), 4 * 200 * 300)
        sink = store.RaySnapshotSink(stores)
        sink.put(chunk, list(map(array_of, shards)), SnapshotVersion(1, 0))
        assert not sink.is_busy(TIMEOUT_S)

    def load(self, stores, manifest):
        """Returns the state, and the number of shards that a store had to send."""
        with patch.object(reader, "_read", wraps=reader._read) as read:
            loaded = load(stores, manifest)
        return loaded, sum(len(call.args[1]) for call in read.call_args_list)


def load(stores, manifest):
    loaded = state_of(0)
    Snapshot(manifest, partial(reader.fetch, stores, lambda: False)).load_all(loaded)
    return loaded


def is_state_of(step, shards):
    return all(a.data.equal(b.data) for a, b in zip(shards, state_of(step), strict=True))


def test_a_damaged_copy_gives_way_to_the_other_and_then_to_an_older_snapshot(
    cluster, tmp_path, monkeypatch
):
    monkeypatch.setattr(reader, "READ_ELEMENTS", 1)  # More reads than are under way at a time.
    with attached(cluster), WorkerPool() as pool:
        (first, second), stores = cluster.nodes, pool.stores.actors
        pool.stores.ensure(cluster.nodes)
        sender, rank = (Rank.options(**on_node(node)).remote() for node in (second, first))
        wait_until(lambda: len(pool.stores.started()) == 2, "the stores")
        for step in (1, 2):
            ray.get(sender.send.remote(list(stores.values()), step))
        ray.kill(sender)  # Ray's references to the chunks die with it.

        def newest():
            return recovery.recover_state(pool, [], 2, TIMEOUT_S)

        def assert_restores(step, shards_sent):
            loaded, sent = ray.get(rank.load.remote(stores, newest()))
            assert is_state_of(step, loaded) and sent == shards_sent

        assert is_state_of(2, load(stores, newest()))
        assert_restores(2, shards_sent=0)
        damage_stored(stores[first], 2)
        with pytest.raises(SnapshotDamaged):
            ray.get(rank.load.remote(stores, newest()))
        assert pool.stores.take_damage(TIMEOUT_S) == [(first, 2, "model.3")]
        assert_restores(2, shards_sent=4)

        damage_stored(stores[second], 2)
        assert not recovery.save_from_snapshot(pool, newest(), tmp_path / "draft", TIMEOUT_S)
        assert pool.stores.take_damage(TIMEOUT_S) == [(second, 2, "model.3")]
        assert_restores(1, shards_sent=0)
        assert pool.stores.take_damage(TIMEOUT_S) == []


def test_a_run_goes_on_from_the_other_copy_and_then_from_a_checkpoint(start, cluster, undisturbed):
    with start("strategy=zero1", "checkpoint.every_steps=3", *undisturbed.overrides) as run:
        workers = run.trains_on(3)["workers"]
        # A rank of the larger node is killed, so both nodes still have a rank that reads its store.
        victim = next(w["pid"] for w in workers if w["node"] == cluster.nodes[0])
        assert damage_next_reads(cluster, choose=lambda stores: stores[:1]) == 1
        os.kill(victim, signal.SIGKILL)
        assert run.event("restore")["source"] == "memory"
        assert len(events(run.folder, "damaged")) == 1

        run.event("restore", 2)
        workers = run.trains_on(3)["workers"]
        assert damage_next_reads(cluster, count=10**6) == 2
        os.kill(workers[0]["pid"], signal.SIGKILL)
        assert run.event("restore", 3)["source"] == "checkpoint"
        run.stop_after_more_steps()

    assert {event["node"] for event in events(run.folder, "damaged")} == set(cluster.nodes)
    assert [event["cause"] for event in events(run.folder, "failure")] == ["worker_died"] * 2
    undisturbed.assert_same(run.folder)
