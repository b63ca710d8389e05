"""These tests check the command and the files that `submit` would send to a Jobs server."""

import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from orchestrator.cli.main import main
from tests.support.cli import user_folder  # noqa: F401

pytestmark = pytest.mark.usefixtures("user_folder")
URL = "http://me:HUSH@127.0.0.1:9/a.txt?token=HUSH"
CONFIG = """
data: {path: "${oc.env:URL}", text_field: "${oc.env:FIELD}"}
model: {architecture: {hidden_size: "${oc.decode:${oc.env:WIDTH}}"}}
train: {seed: "${oc.decode:${oc.env:WIDTH,0}}", steps: 5}
submit: {address: "${oc.env:HEAD}", env: {HF_TOKEN: "${oc.env:FIELD}"}}
"""
LOAD = """
import sys
from orchestrator import load_config
*keys, _, folder, _, name, run_dir = sys.argv[1:]
c = load_config([*keys, run_dir], config_dir=folder, config_name=name)
width, heads = (c.model.architecture[name] for name in ("hidden_size", "num_key_value_heads"))
print(c.data.path, c.data.eval_path, c.data.text_field, width, heads, c.train.seed, c.train.steps)
"""


@pytest.fixture
def sent(monkeypatch):
    """Returns the list of submitted (command, environment), and keeps the upload in ./job."""
    jobs = []

    class Server:
        def __init__(self, address):
            self.address = f"http://{address}"

        def submit(self, name, command, runtime_env):
            shutil.copytree(runtime_env["working_dir"], "job")
            jobs.append((command, runtime_env["env_vars"]))

    monkeypatch.setattr("orchestrator.commands.submit.JobsServer", Server)
    return jobs


def test_a_job_gets_this_machines_values_and_its_command_has_no_secret(sent, monkeypatch, capsys):
    variables = {"URL": URL, "FIELD": "1e3${x}", "WIDTH": "64", "HEAD": "me:HUSH@127.0.0.1:9"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    Path("conf/mine.yaml").write_text(CONFIG)
    Path("conf/notes.txt").write_text("not a preset")
    keys = [f"data.eval_path={URL}2", "model.architecture.num_key_value_heads=2", "train.steps=7"]
    assert main(["submit", *keys, "submit.wait=false", "-cd", "conf", "-cn", "mine"]) == 0
    ((command, environment),) = sent
    assert "HUSH" not in f"{command} {environment} {capsys.readouterr()}"
    assert "train.steps=7" in command and not list(Path("job").rglob("notes.txt"))

    job = [sys.executable, "-c", LOAD, *shlex.split(command)[8:]]
    found = subprocess.run(job, cwd="job", env={}, capture_output=True, text=True, check=False)
    assert found.stdout.split() == [URL, f"{URL}2", "1e3${x}", "64", "2", "64", "7"], found.stderr


def test_a_job_gets_the_webhook_and_its_command_does_not_show_it(sent, capsys):
    assert main(["submit", "log.webhook=http://127.0.0.1:9/HUSH", "submit.wait=false"]) == 0
    ((command, environment),) = sent
    assert "HUSH" not in f"{command} {environment} {capsys.readouterr()}"
    assert "/HUSH" in Path("job/orchestrator/conf/submitted/values.yaml").read_text()


def test_a_job_gets_the_keys_and_the_inputs_of_a_config_file(sent, monkeypatch):
    monkeypatch.setenv("FIELD", "body")
    Path("a.jsonl").write_text('{"body": "Some text."}')
    Path("my.yaml").write_text(
        "strategy: zero1\ndata: {path: a.jsonl, text_field: '${oc.env:FIELD}'}\noptim.lr: 1e-4\n"
        "train.epochs: 2\nrun.dir: /shared/run\nsubmit: {wait: false, env: {HF_TOKEN: HUSH}}"
    )
    assert main(["submit", "my.yaml", "train.steps=7"]) == 0
    ((command, environment),) = sent
    assert environment["HF_TOKEN"] == "HUSH" and "HUSH" not in command
    assert not [file for file in Path("job").rglob("*.yaml") if "HUSH" in file.read_text()]
    job = [sys.executable, *shlex.split(command)[6:], "--cfg", "job"]
    found = subprocess.run(job, cwd="job", env={}, capture_output=True, text=True, check=True)
    c = yaml.safe_load(found.stdout)
    assert (c["strategy"]["zero"], c["optim"]["lr"], c["train"]["steps"]) == (1, 1e-4, 7)
    assert (c["data"]["text_field"], c["run"]["dir"]) == ("body", "/shared/run")
    assert Path(c["data"]["path"]) == Path("job/files/data.path/0/a.jsonl").resolve()


def test_a_preset_that_a_variable_chooses_is_refused_before_the_upload(sent, monkeypatch, capsys):
    monkeypatch.setenv("KIND", "ddp")
    Path("conf/mine.yaml").write_text(
        "defaults: [schema, {model: tiny}, {strategy: '${oc.env:KIND,auto}'}, _self_]"
    )
    assert main(["submit", "-cd", "conf", "-cn", "mine"]) == 2
    assert "Name that preset on the command line" in capsys.readouterr().err and not sent


def test_a_wrong_pattern_is_refused_before_the_upload(sent, capsys):
    assert main(["submit", "data.path=a**b.txt"]) == 2
    assert "Invalid pattern" in capsys.readouterr().err and not sent
