"""Whole runs on the embedded cluster."""

import ipaddress
import json
import os
import re
import shutil
import signal
from contextlib import suppress

import psutil
import pytest
from transformers import AutoModelForCausalLM

from orchestrator import load_config, train
from tests.support.drivers import curve, driver, events, is_alive, wait_until
from tests.support.reference import assert_same_curve, assert_same_weights


def is_loopback(ip):
    address = ipaddress.ip_address(ip)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def addresses_of(processes):
    found = set()
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            found |= {end.ip for line in process.net_connections() for end in line[3:5] if end}
    return found


def test_a_worker_and_then_the_driver_are_killed_and_it_resumes_as_ddp(tmp_path, undisturbed):
    overrides, expected, weights = undisturbed
    folder, home = tmp_path / "run", tmp_path / "home"
    home.mkdir()
    four = ["+strategy=dp_pp_tp_zero1", "cluster.gpus_per_node=2"]
    with driver(folder, *four, *overrides, env={"HOME": str(home)}) as first:
        plan = first.event("plan")
        assert [plan["layout"][key] for key in ("dp", "pp", "tp", "zero")] == [2, 2, 1, 1]
        assert len({w["node"] for w in plan["workers"]}) == 2
        first.step(6)
        os.kill(plan["workers"][2]["pid"], signal.SIGKILL)

        failure = first.event("failure")
        assert (failure["cause"], failure["detail"][:6]) == ("worker_died", "Rank 2")
        assert first.event("plan", 2)["layout"] == plan["layout"]
        assert "raylet" not in first.output
        assert first.event("restore")["step"] >= 4
        first.step(failure["step"] + 5)
        processes = first.descendants()
        addresses = addresses_of(processes)
        assert addresses and all(map(is_loopback, addresses)), addresses
        first.process.kill()
    wait_until(lambda: not any(map(is_alive, processes)), "the cluster to end", seconds=20)
    assert list(home.iterdir()) == []
    assert len(curve(folder)) < 40

    with driver(folder, "strategy=ddp", "cluster.nodes=1", "cluster.gpus_per_node=3") as second:
        second.ends_with(0)
    assert_same_curve(curve(folder), expected)
    assert curve(folder)[-1]["gpus"] == json.loads((folder / "plan.json").read_text())["gpus"] == 3
    assert_same_weights(
        AutoModelForCausalLM.from_pretrained(folder / "model").state_dict(), weights
    )
    assert sorted(p.name for p in (folder / "checkpoints").iterdir()) == [
        "step-00000036",
        "step-00000040",
    ]
    assert [event["status"] for event in events(folder, "finish")] == ["done"]


def surroundings():
    variables = [os.environ.get(f"RAY_{name}") for name in ("AUTH_MODE", "AUTH_TOKEN", "TMPDIR")]
    return variables, signal.getsignal(signal.SIGTERM), psutil.Process().children()


def test_train_from_python_twice_in_one_process(tmp_path, undisturbed):
    overrides, expected, _ = undisturbed
    one_gpu = [f"run.dir={tmp_path}", "cluster.nodes=1", "cluster.gpus_per_node=1"]
    before = surroundings()
    stopped = train(load_config([*overrides, *one_gpu, "train.max_minutes=0.001"]))
    assert (stopped.status, stopped.step, stopped.signal) == ("stopped", 1, None)
    result = train(load_config([f"run.dir={tmp_path}"]))
    assert (result.run_dir, result.step) == (tmp_path, 40)
    assert result.loss == pytest.approx(expected[-1]["loss"], abs=2e-4)
    assert train(load_config([f"run.dir={tmp_path}"])) == result  # done, so it starts no cluster
    assert len(events(tmp_path, "plan")) == 2
    assert surroundings() == before


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_nothing_is_sent_to_any_address_but_loopback(tmp_path):
    trace = tmp_path / "trace"
    calls = "trace=bind,connect,sendto,sendmsg,sendmmsg"
    strace = ["strace", "-f", "--seccomp-bpf", "-qq", "-e", calls, "-e", "signal=none", "-o", trace]
    shape = ["cluster.nodes=2", "cluster.gpus_per_node=1", "cluster.device=cpu", "train.steps=2"]
    with driver(tmp_path / "run", *shape, prefix=strace) as traced:
        traced.ends_with(0)
    pattern = r'port=htons\((\d+)\).*?(?:inet_addr\(|AF_INET6, )"([^"]+)"'
    ends = set(re.findall(pattern, trace.read_text(errors="replace")))
    assert ends and [(ip, port) for port, ip in ends if port == "53" or not is_loopback(ip)] == []
