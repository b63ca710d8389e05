"""Checkpoints, listings and leases in S3, with moto as the server."""

import errno
import pickle
import tempfile
import threading
import time
from contextlib import suppress
from itertools import count

import pytest
import torch
import torch.distributed.checkpoint as dcp
from s3fs import S3FileSystem

from orchestrator import RunFailed, UserError
from orchestrator.cli.main import main
from orchestrator.common import lock
from orchestrator.common.storage import as_path, glob_files
from orchestrator.record.folder import RunFolder
from orchestrator.record.samples import read_samples
from orchestrator.state import checkpoint as checkpoints
from orchestrator.state.checkpoint import Checkpoint, write_shards, write_single_process
from orchestrator.state.checkpoint_dir import LocalCheckpointDir
from orchestrator.state.manifest import CorruptCheckpoint, TrainState
from orchestrator.state.shards import TensorShard
from tests.support.s3 import serving_s3

URL = "s3://bucket/runs/first"


@pytest.fixture(scope="module", autouse=True)
def s3():
    with serving_s3():
        yield


def save(checkpoint_dir, step, attempt="a"):
    write_single_process(
        staging_dir := checkpoint_dir.staging_dir(step, attempt),
        [TensorShard.whole("x", torch.ones(2))],
    )
    return checkpoint_dir.commit(staging_dir, TrainState(step=step))


def test_a_checkpoint_is_quarantined_with_its_files_and_its_step_can_be_saved_again():
    checkpoint_dir = LocalCheckpointDir.at("s3://bucket/quarantined", "run", keep=2)
    first, second = save(checkpoint_dir, 1), save(checkpoint_dir, 2)
    next(second.glob("run-a/*.distcp")).write_bytes(b"")
    with pytest.raises(CorruptCheckpoint, match="cut short"):
        Checkpoint(second).load_into(TensorShard.whole("x", torch.empty(2)))
    checkpoint_dir.quarantine(second)
    checkpoint_dir.discard_staging_dirs()
    assert checkpoint_dir.list_complete() == [first] and list(second.glob("run-a/*.distcp"))
    assert (
        Checkpoint(save(checkpoint_dir, 2, "b")).state.step == 2
        and checkpoint_dir.latest() == second
    )


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_checkpoint_goes_over_many_connections_in_bounded_memory(monkeypatch, tmp_path):
    monkeypatch.setattr(checkpoints, "OBJECT_BYTES", 400)
    connections, real = checkpoints.CONNECTIONS, as_path(URL).fs.pipe_file
    tensors = {f"t{n}": torch.randn(100) for n in range(3 * connections)}
    all_at_once, uploaded, ahead = threading.Barrier(connections, timeout=60), [], []
    failures = [OSError(errno.EREMOTEIO, "We encountered an internal error.")]

    def upload(path, data):
        if path.endswith(".distcp"):
            all_at_once.wait()
        if path.endswith(f"_{len(tensors) - 1}.distcp") and failures:
            raise failures.pop()
        real(path, data)
        uploaded.append(path)

    def shards():
        uploaded.clear()
        for number, (name, tensor) in enumerate(tensors.items()):
            ahead.append(number - len(uploaded))
            yield TensorShard.whole(name, tensor)

    checkpoint_dir = LocalCheckpointDir.at("s3://bucket/parallel", "run", timeout_s=60)
    staging_dir = checkpoint_dir.staging_dir(1, "a")
    monkeypatch.setattr(staging_dir.fs, "pipe_file", upload)
    checkpoint_dir.retry.call(
        lambda: write_single_process(staging_dir, shards()), sleep=lambda _: None
    )
    assert len(ahead) == 2 * len(tensors), "the failure of the last upload repeats the save"
    assert max(ahead) <= connections + 1
    saved = checkpoint_dir.commit(staging_dir, TrainState(step=1))
    saved.fs.get(saved.path, str(tmp_path / "copy"), recursive=True)
    loaded = {name: torch.empty(100) for name in tensors}
    dcp.load(loaded, checkpoint_id=tmp_path / "copy", no_dist=True)
    torch.testing.assert_close(loaded, tensors, atol=0, rtol=0)


@pytest.mark.parametrize("failing", range(4))
def test_a_listing_that_fails_is_never_taken_for_an_empty_one(monkeypatch, failing):
    checkpoint_dir = LocalCheckpointDir.at(f"s3://bucket/listed[{failing}]", "run", keep=2)
    complete = [save(checkpoint_dir, 1), save(checkpoint_dir, 2)]
    write_shards(staging_dir := checkpoint_dir.staging_dir(3, "a"), 0, [])
    calls, real = count(), S3FileSystem._call_s3

    async def call(self, method, *args, **kwargs):
        if method == "list_objects_v2" and next(calls) == failing:
            raise OSError(errno.EREMOTEIO, "We encountered an internal error.")
        return await real(self, method, *args, **kwargs)

    monkeypatch.setattr(S3FileSystem, "_call_s3", call)
    with suppress(OSError):
        assert checkpoint_dir.list_complete() == complete
        checkpoint_dir.discard_staging_dirs()
    monkeypatch.setattr(S3FileSystem, "_call_s3", real)
    checkpoint_dir.discard_staging_dirs()
    assert not staging_dir.exists()
    for checkpoint in complete:
        Checkpoint(checkpoint).load_into(TensorShard.whole("x", torch.empty(2)))


def test_patterns_match_as_on_a_disk():
    for name in ("a.txt", "b.txt", "a.csv", "in/c.txt", "in/deep/d.txt"):
        as_path(f"s3://bucket/glob/{name}").write_text(name)
    for pattern, names in {
        "*.txt": "ab",
        "a*.txt": "a",
        "*/*.txt": "c",
        "**/*.txt": "abcd",
        "no/*": "",
    }.items():
        found = glob_files(as_path(URL).fs, f"bucket/glob/{pattern}")
        assert "".join(sorted(name[-5] for name in found)) == names


@pytest.mark.parametrize("key", ["run.dir", "checkpoint.dir", "data.path"])
def test_a_missing_bucket_is_named_at_the_start(key, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main([f"{key}=s3://missing/first"]) == 2
    assert "s3://missing/first" in (stderr := capsys.readouterr().err) and "bucket" in stderr


@pytest.mark.parametrize("name", ["AWS_REGION", "AWS_DEFAULT_REGION"])
def test_a_pickled_path_keeps_the_drivers_region(monkeypatch, name):
    monkeypatch.delenv("AWS_REGION", raising=False)
    with monkeypatch.context() as on_the_driver:
        on_the_driver.setenv(name, "eu-north-1")
        sent = pickle.dumps(as_path(URL))
    assert pickle.loads(sent).fs.s3.meta.region_name == "eu-north-1"


def test_a_second_run_is_refused_the_folders_of_a_live_one(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "LEASE_RENEWAL_SECONDS", 0.3)
    url, shared = "s3://bucket/leased", "s3://bucket/shared"
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with RunFolder.open(url) as first, first.holding(shared):
        (other_machine := tmp_path / "other").mkdir()
        monkeypatch.setattr(tempfile, "tempdir", str(other_machine))
        with pytest.raises(UserError, match="still going"), RunFolder.open(url):
            pass
        refused = pytest.raises(UserError, match=r"another checkpoint\.dir")
        with RunFolder.open(str(tmp_path / "second")) as second, refused, second.holding(shared):
            pass
        # This is what a driver sees if another took the lease at the same moment as it did.
        with pytest.raises(RunFailed, match="Another driver has taken s3://bucket/shared"):
            for _ in range(100):
                as_path(f"{shared}/.lease-checkpoints").write_text('{"driver": "another"}')
                time.sleep(0.1)
                first.restore_if_missing()
    assert not as_path(url).exists() and as_path(f"{shared}/.lease-checkpoints").exists()


def test_samples_are_uploaded_and_continued_on_another_machine(tmp_path, monkeypatch):
    samples = [{"prompt": "q", "answer": "a", "expected": None}]
    for step in (0, 5):
        (machine := tmp_path / str(step)).mkdir()
        monkeypatch.setattr(tempfile, "tempdir", str(machine))
        with RunFolder.open("s3://bucket/sampled") as folder:
            folder.samples(step, samples)
            folder.upload()
            found = read_samples(folder)
    assert found == {0: samples, 5: samples}


def test_old_checkpoints_and_exports_are_removed_without_the_users_files(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    url = "s3://bucket/pruned"
    with RunFolder.open(url) as folder:
        checkpoint_dir = LocalCheckpointDir.at(f"{url}/checkpoints", "run", keep=1)
        first = save(checkpoint_dir, 1)
        for mine in (first / "scores.txt", folder.uri / "model/README.md"):
            mine.write_text("mine")
        (folder.uri / "model/model.safetensors").write_text("old")
        second = save(checkpoint_dir, 2)
        new = ["model-00001-of-00001.safetensors", "model.safetensors.index.json"]
        with folder.replacing("model") as staging_dir:
            for name in new:
                (staging_dir / name).write_text("new")
        folder.upload("model")
    assert [file.name for file in first.rglob("*")] == ["scores.txt"]
    assert sorted(file.name for file in (folder.uri / "model").iterdir()) == ["README.md", *new]
    with pytest.raises(UserError, match="folder of a checkpoint"), RunFolder.open(str(second)):
        pass
