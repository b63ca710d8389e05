"""These tests run the main job as a new user would: from a wheel, outside the repository.

Its processes start in the ordinary way, and not from the fork server.
"""

import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from transformers import pipeline

from tests.support.drivers import curve, driver, is_loopback

CALLS = "trace=bind,connect,sendto,sendmsg,sendmmsg"
STRACE = ["strace", "-f", "--seccomp-bpf", "-qq", "-e", CALLS, "-e", "signal=none", "-o"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed")
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", folder]
    subprocess.run(build, cwd=Path(__file__).parents[2], check=True, capture_output=True)
    zipfile.ZipFile(next(folder.glob("*.whl"))).extractall(site := folder / "site")
    env = {"PYTHONPATH": str(site), "PYTHONDONTWRITEBYTECODE": "", "CUDA_VISIBLE_DEVICES": ""}
    (folder / "home").mkdir()
    env |= {"HOME": str(folder / "home"), "FORK_SERVER": ""}
    prefix = [*STRACE, folder / "trace"] if shutil.which("strace") else []
    overrides = "+strategy=dp_pp_tp_zero1", "cluster.gpus_per_node=1", "train.steps=12"
    with driver(folder / "run", *overrides, env=env, prefix=prefix) as run:
        run.ends_with(0)
    return run


def test_the_main_job_from_a_wheel(run):
    site = run.folder.with_name("site")
    packages = {path.name for path in site.iterdir() if not path.name.endswith(".dist-info")}
    assert packages == {"orchestrator", "strategies"}
    assert list(site.glob("orchestrator/cluster/__pycache__/runtime.*")), (
        "the workers ran another copy"
    )
    assert "with ZeRO-1, on 2 virtual GPUs" in run.output and "random weights" in run.output
    assert curve(run.folder)[-1]["loss"] < curve(run.folder)[0]["loss"] - 2
    assert list(run.folder.with_name("home").iterdir()) == []
    generate = pipeline("text-generation", run.folder / "model")
    assert len(generate("The ", max_new_tokens=8, do_sample=False)[0]["generated_text"]) > 4


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_nothing_is_sent_to_any_address_but_loopback(run):
    pattern = r'port=htons\((\d+)\).*?(?:inet_addr\(|AF_INET6, )"([^"]+)"'
    ends = set(re.findall(pattern, run.folder.with_name("trace").read_text(errors="replace")))
    assert ends and [(ip, port) for port, ip in ends if port == "53" or not is_loopback(ip)] == []
