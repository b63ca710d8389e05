"""A flipped bit is found in the rows that are read, and the run goes on without that copy."""

from functools import partial

import numpy as np
import pytest

from orchestrator.protocol.worker import Failure
from orchestrator.state import snapshot_checksums
from orchestrator.state.snapshot_checksums import block_checksums, is_intact
from orchestrator.state.snapshot_index import DamagedCopy
from tests.support.fake_cluster import FakeRun
from tests.support.planning import virtual


def test_every_flipped_bit_is_found_by_every_read_of_its_row(monkeypatch):
    monkeypatch.setattr(snapshot_checksums, "BLOCK_BYTES", 16)  # A row has 12 bytes.
    array = np.arange(21, dtype=np.float32).reshape(7, 3)
    checksums, data = block_checksums(array), array.reshape(-1).view(np.uint8)
    reads = [(slice(start, stop), slice(0, 3)) for stop in range(8) for start in range(stop)]
    assert all(is_intact(array, checksums, rows) for rows in [(), *reads])
    for byte in range(len(data)):
        data[byte] ^= 1 << byte % 8
        row = byte // 12
        assert not is_intact(array, checksums, ())
        for rows in reads:
            if rows[0].start <= row < rows[0].stop:
                assert not is_intact(array, checksums, rows)
            elif not rows[0].start - 2 <= row < rows[0].stop + 2:
                assert is_intact(array, checksums, rows), "other blocks need not be read"
        data[byte] ^= 1 << byte % 8


@pytest.mark.parametrize("array", [np.array(1.5), np.zeros((0, 3)), np.ones(3, bool)])
def test_scalars_and_empty_shards_have_checksums(array):
    checksums = block_checksums(array)
    assert is_intact(array, checksums, tuple(slice(0, size) for size in array.shape))
    assert not array.size or not is_intact(np.zeros_like(array), checksums, ())


def test_damaged_copies_are_reported_and_use_up_no_restart(tmp_path):
    """Both copies of step 6 are damaged, and then both of the older snapshot, of step 5."""
    run = FakeRun(tmp_path, virtual(2, 2), {"elastic.max_restarts": 1, "checkpoint.every_steps": 4})
    cluster, (a, b), found, origins = run.cluster, run.cluster.nodes, [], []
    copies = [(a, 6, 6), (b, 6, 5), (a, 5, 5), (b, 5, None)]
    train = cluster.train

    def train_or_find_damage(request):
        train(request)
        if cluster.snapshot_step:
            origins.append(request.origin.version.step)
            if copies:
                node, step, cluster.snapshot_step = copies.pop(0)
                found.append(DamagedCopy(node, step, "model.weight"))
                cluster.fail(Failure("damaged_snapshot", "Rank 0 was to load a damaged snapshot."))

    cluster.train = train_or_find_damage
    cluster.take_snapshot_damage = lambda: [found.pop() for _ in list(found)]
    cluster.before_step(7, partial(cluster.kill_worker, 1))
    assert run.run().is_complete and cluster.executed == [*range(1, 7), *range(5, 11)]
    assert origins[:4] == [6, 6, 5, 5] and run.events("restore", "source")[0] == "checkpoint"
    assert run.events("damaged", "node") == [a, b, a, b]
    assert run.events("failure", "cause") == ["worker_died"]
    assert "The snapshot of step 6 is damaged" in run.display.text
