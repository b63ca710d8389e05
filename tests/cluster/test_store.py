"""Runs that live in S3, with moto as the store."""

import errno
import logging
import pickle
import shutil
import signal
import threading
from contextlib import suppress
from itertools import count

import pytest
import torch
import torch.distributed.checkpoint as dcp
from moto.server import ThreadedMotoServer
from s3fs import S3FileSystem
from transformers import AutoModelForCausalLM

from orchestrator.cli.main import main
from orchestrator.config.places import matching, place, scratch
from orchestrator.record import mirror
from orchestrator.record.mirror import Mirror
from orchestrator.state import checkpoint as checkpoints
from orchestrator.state.boxes import Box
from orchestrator.state.checkpoint import Checkpoint, write_alone, write_boxes
from orchestrator.state.manifest import Damaged, Progress
from orchestrator.state.shelf import Shelf
from strategies import UserError
from tests.support.drivers import Undisturbed, curve, driver, events, lines_of
from tests.support.reference import assert_same_weights

URL = "s3://bucket/runs/first"


class Store:
    def __init__(self):
        self.port = 0

    def start(self):
        self._server = ThreadedMotoServer("127.0.0.1", self.port, verbose=False)
        self._server.start()
        self.port = self._server.get_host_and_port()[1]

    def stop(self):
        self._server.stop()
        self._server._server.server_close()


@pytest.fixture
def store(monkeypatch):
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    (store := Store()).start()
    keys = {"ACCESS_KEY_ID": "a", "SECRET_ACCESS_KEY": "b"}
    for name, value in (keys | {"ENDPOINT_URL": f"http://127.0.0.1:{store.port}"}).items():
        monkeypatch.setenv(f"AWS_{name}", value)
    place(URL).fs.mkdirs("bucket", exist_ok=True)
    yield store
    store.stop()


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_run_outlives_an_outage_and_then_its_cluster_and_its_disk(store, tmp_path, llama):
    undisturbed = Undisturbed.endless(tmp_path / "calm", llama)

    def on_disk(name):
        """The driver's helpers watch its local copy of the run."""
        (disk := tmp_path / name).mkdir()
        local = disk / scratch(URL).parent.name / scratch(URL).name
        local.parent.mkdir()
        return local, {"TMPDIR": str(disk)}

    local, env = on_disk("first")
    model = shutil.copytree(llama, tmp_path / "first/model")
    (place("s3://bucket/data/rows.jsonl")).write_bytes((tmp_path / "calm/rows.jsonl").read_bytes())
    shape = ["cluster.nodes=1", "cluster.gpus_per_node=2", "strategy=zero1", "log.tensorboard=true"]
    files = [f"model.path={model}", "data.path=s3://bucket/data/", f"run.dir={URL}"]
    with driver(
        local, *undisturbed.overrides, *shape, *files, "checkpoint.every_steps=5", env=env
    ) as run:
        run.event("checkpoint")
        store.stop()
        run.until(lambda: "It cannot be used" in run.output, "it notices")
        run.step(during := len(curve(local)) + 6)
        store.start()
        run.until(lambda: events(local, "checkpoint")[-1]["step"] > during, "a later checkpoint")
        assert events(local, "failure") == []
        run.process.send_signal(signal.SIGKILL)
    shutil.rmtree(tmp_path / "first")

    local, env = on_disk("second")
    steps = len(lines_of(place(URL) / "metrics.jsonl")) + 2
    with driver(
        local, f"run.dir={URL}", f"train.steps={steps}", "cluster.gpus_per_node=1", env=env
    ) as run:
        run.ends_with(0)
    place(URL).fs.get(place(URL).path, str(copy := tmp_path / "copy"), recursive=True)
    assert events(copy, "restore")[-1]["step"] > during and len(curve(copy)) == steps
    undisturbed.assert_same(copy)
    weights = AutoModelForCausalLM.from_pretrained(copy / "model").state_dict()
    assert_same_weights(weights, undisturbed.run.weights())
    norm = {"model.model.norm.weight": weights["model.norm.weight"] * 0}
    dcp.load(norm, checkpoint_id=copy / f"checkpoints/step-{steps:08d}", no_dist=True)
    assert_same_weights(norm["model.model.norm.weight"], weights["model.norm.weight"])
    assert len(list(copy.glob("checkpoints/*/checkpoint.json"))) == 2
    last_worker = events(copy, "plan")[-1]["workers"][0]
    assert list(copy.glob(f"logs/{last_worker['host']}-{last_worker['pid']}-*.out"))
    assert (
        len(list(copy.glob("tensorboard/*"))) == 2 and "done" in (copy / "report.html").read_text()
    )


def save(shelf, step, attempt="a"):
    write_alone(draft := shelf.draft(step, attempt), [Box.whole("x", torch.ones(2))])
    return shelf.publish(draft, Progress(step=step))


def test_a_checkpoint_is_set_aside_with_its_files_and_its_step_can_be_saved_again(store):
    shelf = Shelf.at("s3://bucket/shelf", "run", keep=2)
    first, second = save(shelf, 1), save(shelf, 2)
    next(second.glob("run-a/*.distcp")).write_bytes(b"")
    with pytest.raises(Damaged, match="cut short"):
        Checkpoint(second).fill(Box.whole("x", torch.empty(2)))
    shelf.set_aside(second)
    shelf.discard_drafts()
    assert shelf.whole() == [first] and list(second.glob("run-a/*.distcp"))
    assert Checkpoint(save(shelf, 2, "b")).progress.step == 2 and shelf.newest() == second


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_checkpoint_goes_over_many_connections_in_bounded_memory(store, monkeypatch, tmp_path):
    monkeypatch.setattr(checkpoints, "OBJECT_BYTES", 400)
    connections, real = checkpoints.CONNECTIONS, place(URL).fs.pipe_file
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

    def boxes():
        uploaded.clear()
        for number, (name, tensor) in enumerate(tensors.items()):
            ahead.append(number - len(uploaded))
            yield Box.whole(name, tensor)

    shelf = Shelf.at("s3://bucket/parallel", "run", patience=60)
    draft = shelf.draft(1, "a")
    monkeypatch.setattr(draft.fs, "pipe_file", upload)
    shelf.patiently(lambda: write_alone(draft, boxes()), sleep=lambda _: None)
    assert len(ahead) == 2 * len(tensors), "the failure of the last upload repeats the save"
    assert max(ahead) <= connections + 1
    saved = shelf.publish(draft, Progress(step=1))
    saved.fs.get(saved.path, str(tmp_path / "copy"), recursive=True)
    loaded = {name: torch.empty(100) for name in tensors}
    dcp.load(loaded, checkpoint_id=tmp_path / "copy", no_dist=True)
    torch.testing.assert_close(loaded, tensors, atol=0, rtol=0)


@pytest.mark.parametrize("failing", range(4))
def test_a_listing_that_fails_is_never_taken_for_an_empty_one(store, monkeypatch, failing):
    shelf = Shelf.at(f"s3://bucket/listed[{failing}]", "run", keep=2)
    whole = [save(shelf, 1), save(shelf, 2)]
    write_boxes(draft := shelf.draft(3, "a"), 0, [])
    calls, real = count(), S3FileSystem._call_s3

    async def call(self, method, *args, **kwargs):
        if method == "list_objects_v2" and next(calls) == failing:
            raise OSError(errno.EREMOTEIO, "We encountered an internal error.")
        return await real(self, method, *args, **kwargs)

    monkeypatch.setattr(S3FileSystem, "_call_s3", call)
    with suppress(OSError):
        assert shelf.whole() == whole
        shelf.discard_drafts()
    monkeypatch.setattr(S3FileSystem, "_call_s3", real)
    shelf.discard_drafts()
    assert not draft.exists()
    for checkpoint in whole:
        Checkpoint(checkpoint).fill(Box.whole("x", torch.empty(2)))


def test_patterns_match_as_on_a_disk(store):
    for name in ("a.txt", "b.txt", "a.csv", "in/c.txt", "in/deep/d.txt"):
        place(f"s3://bucket/glob/{name}").write_text(name)
    for pattern, names in {
        "*.txt": "ab",
        "a*.txt": "a",
        "*/*.txt": "c",
        "**/*.txt": "abcd",
        "no/*": "",
    }.items():
        found = matching(place(URL).fs, f"bucket/glob/{pattern}")
        assert "".join(sorted(name[-5] for name in found)) == names


@pytest.mark.parametrize("key", ["run.dir", "checkpoint.dir", "data.path"])
def test_a_missing_bucket_is_named_at_the_start(store, key, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main([f"{key}=s3://missing/first"]) == 2
    assert "s3://missing/first" in (said := capsys.readouterr().err) and "bucket" in said


@pytest.mark.parametrize("name", ["AWS_REGION", "AWS_DEFAULT_REGION"])
def test_the_drivers_region_travels_with_a_path(store, monkeypatch, name):
    monkeypatch.delenv("AWS_REGION", raising=False)
    with monkeypatch.context() as on_the_driver:
        on_the_driver.setenv(name, "eu-north-1")
        sent = pickle.dumps(place(URL))
    assert pickle.loads(sent).fs.s3.meta.region_name == "eu-north-1"


def test_a_second_driver_is_refused_while_the_first_lives(store, tmp_path, monkeypatch):
    monkeypatch.setattr(mirror, "BEAT_SECONDS", 0.5)
    first, second = (Mirror("s3://bucket/leased", tmp_path / name) for name in "ab")
    with first.leased(), pytest.raises(UserError, match="still going"), second.leased():
        pass
    with second.leased():
        assert (second.home / mirror.LEASE).exists()
