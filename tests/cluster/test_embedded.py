"""These tests do whole runs, each on the embedded cluster that the run starts itself."""

import json
import os
import signal
from contextlib import suppress

import psutil
from transformers import AutoModelForCausalLM

from orchestrator import load_config, train
from tests.support.drivers import (
    addresses_of,
    curve,
    driver,
    events,
    is_alive,
    is_loopback,
    wait_until,
)
from tests.support.reference import assert_same_weights


def workers_of(run):
    found = set()
    for process in run.descendants():
        with suppress(psutil.NoSuchProcess):
            found |= {process.pid} if "ray::Worker" in "".join(process.cmdline()) else set()
    return found


def test_a_node_keeps_failing_then_the_driver_is_killed_and_it_resumes_as_ddp(
    tmp_path, undisturbed
):
    folder, home = tmp_path / "run", tmp_path / "home"
    home.mkdir()
    two = ["+strategy=pp", "cluster.gpus_per_node=1", "checkpoint.every_steps=4"]
    env = {"HOME": str(home), "IMPORT_IN_WORKERS": "tests.support.slow_warm_up"}
    with driver(folder, *two, *undisturbed.overrides, env=env) as first:
        doomed, survivor = first.trains_on(2)["workers"]
        killed = [doomed["pid"]]
        os.kill(doomed["pid"], signal.SIGKILL)
        for _ in range(2):  # Each replacement is killed while it warms up.
            (new,) = wait_until(lambda: workers_of(first) - {survivor["pid"], *killed}, "another")
            killed.append(new)
            os.kill(new, signal.SIGKILL)
        assert first.event("node_left_out")["node"] == doomed["node"]
        failure = first.event("failure")
        assert (failure["cause"], failure["detail"][:6]) == ("worker_died", "Rank 0")
        first.step(failure["step"] + 9)
        assert "raylet" not in first.output
        processes = first.descendants()
        addresses = addresses_of(processes)
        assert addresses and all(map(is_loopback, addresses)), addresses
        first.process.kill()
    wait_until(lambda: not any(map(is_alive, processes)), "the cluster to end", seconds=60)
    assert list(home.iterdir()) == []

    steps = len(curve(folder)) // 4 * 4 + 12  # The workers have saved a step or two more.
    shape = ["cluster.nodes=1", "cluster.gpus_per_node=1"]
    with driver(folder, "strategy=ddp", f"train.steps={steps}", *shape) as second:
        second.ends_with(0)
    undisturbed.assert_same(folder)
    assert curve(folder)[-1]["gpus"] == json.loads((folder / "plan.json").read_text())["gpus"] == 1
    weights = AutoModelForCausalLM.from_pretrained(folder / "model").state_dict()
    assert_same_weights(weights, undisturbed.run.weights())
    saved = sorted(path.name for path in (folder / "checkpoints").iterdir())
    assert saved == [f"step-{step:08d}" for step in (steps - 4, steps)]
    assert [event["status"] for event in events(folder, "finish")] == ["done"]


def process_state():
    variables = [os.environ.get(f"RAY_{name}") for name in ("AUTH_MODE", "AUTH_TOKEN", "TMPDIR")]
    return variables, signal.getsignal(signal.SIGTERM), psutil.Process().children()


def test_train_from_python_twice_in_one_process(tmp_path, undisturbed):
    overrides, tmp_path = undisturbed.overrides, tmp_path / "run"
    one_gpu = [f"run.dir={tmp_path}", "train.steps=5", "cluster.nodes=1", "cluster.gpus_per_node=1"]
    before = process_state()
    stopped = train(load_config([*overrides, *one_gpu, "train.max_minutes=0.001"]))
    assert (stopped.status, stopped.step, stopped.signal) == ("stopped", 1, None)
    result = train(load_config([f"run.dir={tmp_path}", "train.profile_steps=[3,5]"]))
    traces = sorted((tmp_path / "profiles").iterdir())
    assert [trace.name for trace in traces] == ["step-3-rank-0.json", "step-5-rank-0.json"]
    names = [event["name"] for event in json.loads(traces[0].read_text())["traceEvents"]]
    assert names.count("aten::_fused_adamw_") == 2  # One step updates two groups of parameters.
    assert (result.run_dir, result.step, result.loss) == (tmp_path, 5, curve(tmp_path)[-1]["loss"])
    undisturbed.assert_same(tmp_path)
    assert (
        train(load_config([f"run.dir={tmp_path}"])) == result
    )  # It is done, so no cluster starts.
    assert len(events(tmp_path, "plan")) == 2
    assert process_state() == before
