"""Whole runs on a cluster that was there before them: a head without GPUs, and a node of 2."""

import json
import os
import re
import signal

import pytest

from orchestrator import load_config
from orchestrator.cluster.embedded import EmbeddedCluster
from tests.support.drivers import curve, events


@pytest.fixture(scope="module")
def cluster():
    with EmbeddedCluster() as cluster:
        cluster.add_node(2)
        yield cluster


def test_tp_above_the_largest_node_is_refused(start, tmp_path):
    with start("strategy.tp=4") as run:
        run.ends_with(2)
    assert "the largest has 2" in run.output
    assert not (tmp_path / "run").exists()


def test_an_address_where_no_ray_listens_is_refused(start):
    with start("cluster.address=127.0.0.1:9") as run:
        run.ends_with(2)
    assert "Cannot attach to Ray at 127.0.0.1:9" in run.output


def test_signals_save_and_stop_and_a_second_run_waits_its_turn(start, tmp_path):
    """The first is a job with no time to end its step, so it saves the one before."""
    job = {"RAY_JOB_CONFIG_JSON_ENV_VAR": json.dumps({"metadata": {"job_submission_id": "a"}})}
    endless = "train.steps=100000", "train.global_batch=4", "train.loss=tests.support.paced:loss"
    with start("strategy=ddp", *endless, env=job | {"RAY_JOB_STOP_WAIT_TIME_S": "0"}) as first:
        first.step(2)
        with start("strategy=ddp", "strategy.dp=1", *endless, name="second") as second:
            second.until(lambda: "Waiting" in second.output, "it waits")
            first.process.send_signal(signal.SIGTERM)
            first.ends_with(128 + signal.SIGTERM)
            second.step(2)
            os.killpg(second.process.pid, signal.SIGINT)  # as a terminal sends Ctrl-C
            second.ends_with(128 + signal.SIGINT)
    assert "Saving the last finished step" in first.output
    for run in (first, second):
        assert events(run.folder, "checkpoint")[-1]["step"] == curve(run.folder)[-1]["step"]
        assert events(run.folder, "finish")[-1]["status"] == "stopped"
        assert f"Resume: python -m orchestrator run.dir={run.folder.name}" in run.output


def test_autotune_measures_the_links_and_times_the_best_layouts(start, tmp_path):
    with start("autotune.layouts=2", "autotune.steps=2", command="autotune") as run:
        run.ends_with(0)
    times = [float(n) for n in re.findall(r"^ +([\d.]+) s ", run.output, re.MULTILINE)]
    assert len(times) == 2 and times == sorted(times) and "(measured)" in run.output
    load_config(run.output.split("Winner")[1].split())
    assert not (tmp_path / "run").exists()
