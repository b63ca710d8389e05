"""A whole run whose folder is in S3, with moto as the server."""

import shutil
import signal

import pytest
import torch.distributed.checkpoint as dcp
from transformers import AutoModelForCausalLM

from orchestrator.common.storage import as_path, scratch_dir
from tests.support.drivers import ACTORS, Undisturbed, curve, driver, events, lines_of, title_of
from tests.support.reference import assert_same_weights
from tests.support.s3 import serving_s3

URL = "s3://bucket/runs/first"


SHORT_LEASE = """
import sys
from orchestrator.cli.main import main
from orchestrator.common import lock

lock.LEASE_RENEWAL_SECONDS = 0.25  # The driver waits for the killed driver's lease to expire.
sys.exit(main(sys.argv[1:]))
"""


@pytest.fixture
def store():
    with serving_s3() as server:
        yield server


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_run_outlives_an_outage_and_then_its_cluster_and_its_disk(store, tmp_path, llama):
    undisturbed = Undisturbed.endless(tmp_path / "undisturbed", llama)

    def new_disk(name):
        """Returns the driver's local copy of the run, and the variables that put it there."""
        (disk := tmp_path / name).mkdir()
        local = disk / scratch_dir(URL).parent.name / scratch_dir(URL).name
        local.parent.mkdir()
        return local, {"TMPDIR": str(disk)}

    local, env = new_disk("first")
    model = shutil.copytree(llama, tmp_path / "first/model")
    (as_path("s3://bucket/data/rows.jsonl")).write_bytes(
        (tmp_path / "undisturbed/rows.jsonl").read_bytes()
    )
    shape = ["cluster.nodes=1", "cluster.gpus_per_node=2", "strategy=zero1", "log.tensorboard=true"]
    files = [f"model.path={model}", "data.path=s3://bucket/data/", f"run.dir={URL}"]
    with driver(
        local, *undisturbed.overrides, *shape, *files, "checkpoint.every_steps=5", env=env
    ) as run:
        run.event("checkpoint")
        store.stop()
        run.until(lambda: "S3 cannot be used" in run.output, "it notices")
        run.step(during := len(curve(local)) + 6)
        store.start()
        run.until(lambda: events(local, "checkpoint")[-1]["step"] > during, "a later checkpoint")
        assert events(local, "failure") == []
        # The actors die with the driver, as on a lost machine. Otherwise they would save a draft.
        actors = [p for p in run.descendants() if title_of(p).startswith(ACTORS)]
        assert actors
        run.process.send_signal(signal.SIGSTOP)
        for actor in actors:
            actor.kill()
        run.process.send_signal(signal.SIGKILL)
    shutil.rmtree(tmp_path / "first")

    local, env = new_disk("second")
    steps = len(lines_of(as_path(URL) / "metrics.jsonl")) + 2
    with driver(
        local,
        f"run.dir={URL}",
        f"train.steps={steps}",
        "cluster.gpus_per_node=1",
        env=env,
        program=SHORT_LEASE,
    ) as run:
        run.ends_with(0)
    as_path(URL).fs.get(as_path(URL).path, str(copy := tmp_path / "copy"), recursive=True)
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
