"""These runs share an existing cluster, with a head without GPUs and one node of 2 GPUs."""

import json
import os
import re
import shutil
import signal

import pytest
import yaml
from transformers import AutoModelForCausalLM

from orchestrator import load_config, train
from orchestrator.cli.main import main
from orchestrator.cluster.embedded import EmbeddedCluster
from tests.support.drivers import Undisturbed, attached, curve, events
from tests.support.reference import assert_same_weights
from tests.support.runs import layout, random_rows
from tests.support.web import SECRET, private_file


@pytest.fixture(scope="module")
def cluster():
    with EmbeddedCluster() as cluster:
        cluster.add_node(2)
        yield cluster


@pytest.fixture
def web():
    with private_file() as server:
        yield server


def test_tp_above_the_largest_node_is_refused(start, tmp_path):
    with start("strategy.tp=4") as run:
        run.ends_with(2)
    assert "the largest has 2" in run.output
    assert [path.name for path in (tmp_path / "run").iterdir()] == ["tokens"]


def test_an_address_where_no_ray_listens_is_refused(start):
    with start("cluster.address=127.0.0.1:9") as run:
        run.ends_with(2)
    assert "Cannot attach to Ray at 127.0.0.1:9" in run.output


def test_signals_save_and_stop_and_a_second_run_waits_its_turn(start, web, capsys):
    """The first run is a Ray job with no time to finish its step, so it saves the step before.

    Both read their data from a URL with a password and a token.
    """
    as_job = {"RAY_JOB_CONFIG_JSON_ENV_VAR": json.dumps({"metadata": {"job_submission_id": "a"}})}
    endless = (
        "train.steps=100000",
        "train.global_batch=4",
        f"data.path={web.url}",
        "train.callbacks=tests.support.paced:Paced",
    )
    with start("strategy=ddp", *endless, env=as_job | {"RAY_JOB_STOP_WAIT_TIME_S": "0"}) as first:
        first.step(2)
        with start("strategy=ddp", "strategy.dp=1", *endless, name="second") as second:
            second.until(lambda: "Waiting" in second.output, "it waits")
            first.process.send_signal(signal.SIGTERM)
            first.ends_with(128 + signal.SIGTERM)
            second.step(2)
            os.killpg(second.process.pid, signal.SIGINT)  # A terminal sends Ctrl-C like this.
            second.ends_with(128 + signal.SIGINT)
    assert "Saving the last finished step" in first.output
    for run in (first, second):
        assert events(run.folder, "checkpoint")[-1]["step"] == curve(run.folder)[-1]["step"]
        assert events(run.folder, "finish")[-1]["status"] == "stopped"
        assert f"Resume: python -m orchestrator run.dir={run.folder.name}" in run.output
    assert_resumes_and_keeps_no_secret(first, web, capsys)


def assert_resumes_and_keeps_no_secret(run, web, capsys):
    resume = [f"run.dir={run.folder}", f"train.steps={curve(run.folder)[-1]['step']}"]
    expired, web.token = web.url, f"{SECRET}2"
    assert main(["report", *resume]) == 0
    assert main(resume) == main([*resume, f"data.path={expired}"]) == 2
    assert main([*resume, f"data.path={web.url}"]) == 0
    output = "".join(capsys.readouterr())
    assert "Give data.path again" in output and "403" in output and "Done" in output
    files = [file for file in run.folder.rglob("*") if file.is_file()]
    assert {"logs", "model"} <= {file.parent.name for file in files}
    assert not [file for file in files if SECRET.encode() in file.read_bytes()]
    assert SECRET not in output + run.output

    # An earlier release saved the whole URL.
    saved = yaml.safe_load((run.folder / "config.yaml").read_text())
    saved["data"]["path"] = web.url
    (run.folder / "config.yaml").write_text(yaml.safe_dump(saved))
    assert main(resume) == 0


def test_ray_records_the_drivers_command_without_its_secrets(cluster, monkeypatch):
    command = ["python", "-m", "orchestrator", "data.path=http://me:PW@host/a?token=T"]
    monkeypatch.setattr("ray._private.utils.list2cmdline", lambda _: " ".join(command))
    with attached(cluster) as gcs:
        commands = [job.entrypoint for job in gcs.get_all_job_info().values()]
    assert "python -m orchestrator data.path=http://***@host/a?token=***" in commands


def test_autotune_measures_the_links_and_times_the_best_layouts(start, tmp_path):
    with start("autotune.layouts=2", "autotune.steps=2", command="autotune") as run:
        run.ends_with(0)
    times = [float(n) for n in re.findall(r"^ +([\d.]+) s ", run.output, re.MULTILINE)]
    assert len(times) == 2 and times == sorted(times) and "(measured)" in run.output
    load_config(run.output.split("Winner")[1].split())
    assert not (tmp_path / "run").exists()


def test_a_run_whose_folder_is_moved_keeps_its_results_and_says_where(start, tmp_path, undisturbed):
    folder = tmp_path / "run"
    with start("elastic.max_gpus=1", *undisturbed.overrides) as run:
        run.step(2)
        folder.rename(tmp_path / "moved")
        run.process.terminate()
        run.ends_with(128 + signal.SIGTERM, may_say="Warning")
    (warning,) = events(folder, "warning")
    assert "moved or removed, so it is made again as run." in warning["detail"]
    (checkpoint,) = (folder / "checkpoints").glob("step-*")
    step = int(checkpoint.name.removeprefix("step-"))
    result = train(load_config([f"run.dir={folder}", f"train.steps={step}"]))
    undisturbed.run.train(layout(), step, cpu=True)
    weights = AutoModelForCausalLM.from_pretrained(result.run_dir / "model").state_dict()
    assert_same_weights(weights, undisturbed.run.weights())


def test_a_run_whose_snapshots_stop_says_so_once_and_trains_on(start, tmp_path, llama):
    settings = {"train.steps": 9, "train.global_batch": 2}
    overrides = Undisturbed(tmp_path / "data", llama, random_rows([4, 5]), settings).overrides
    full_store = "train.callbacks=tests.support.full_store:FullStore"
    with start(*overrides, full_store, "strategy=ddp", "strategy.dp=2") as run:
        run.ends_with(0, may_say="Warning")
    (event,) = events(run.folder, "unprotected")
    assert "OutOfDiskError" in event["detail"] and "--object-store-memory" in event["detail"]
    assert "Snapshots have stopped" in run.output and len(curve(run.folder)) == 9


def test_tokens_that_are_removed_in_mid_run_are_built_again(start, tmp_path, undisturbed):
    with start("strategy=ddp", "elastic.max_restarts=1", *undisturbed.overrides) as run:
        doomed = run.trains_on(2)["workers"][1]
        shutil.rmtree(run.folder / "tokens")
        os.kill(doomed["pid"], signal.SIGKILL)
        assert "about.json is missing" in run.event("damaged")["detail"]
        run.stop_after_more_steps()
    assert [event["cause"] for event in events(run.folder, "failure")] == ["worker_died"]
    undisturbed.assert_same(run.folder)
