"""A config file or a dict gives the config that the same keys give on the command line."""

from pathlib import Path

import numpy as np
import pytest
import yaml
from upath import UPath

from orchestrator import UserError, load_config
from orchestrator.cli.main import main
from orchestrator.config.values import to_yaml
from tests.support.cli import earlier_run, user_folder  # noqa: F401

pytestmark = pytest.mark.usefixtures("user_folder")
FILE = """
model: tiny_moe
model.architecture.hidden_size: 64
strategy: {name: zero1, dp: 2}
data:
  path: [a.txt, é b.txt]
  text_field: "007"
optim.lr: 1e-4
optim: {betas: [0.8, 0.9]}
train.epochs: 2
lora:
"""
KEYS = [
    *("model=tiny_moe", "model.architecture.hidden_size=64", "strategy=zero1", "strategy.dp=2"),
    *("data.path=[a.txt,é b.txt]", "data.text_field=007", "optim.lr=1e-4", "optim.betas=[0.8,0.9]"),
]


def printed(capsys, *words):
    assert main([*words, "--cfg", "job"]) == 0
    return list(yaml.safe_load_all(capsys.readouterr().out))


def test_a_file_and_a_dict():
    Path("conf/my.yml").write_text(FILE, "utf-8-sig", newline="\r\n")
    expected = load_config([*KEYS, "train.epochs=2"])
    assert load_config("conf/my.yml") == load_config(Path("conf/my.yml")) == expected
    assert expected == load_config(
        {
            "model": "tiny_moe",
            "model.architecture": {"hidden_size": np.int64(64)},
            "strategy": "zero1",
            "strategy.dp": 2,
            "data": {"path": (Path("a.txt"), "é b.txt"), "text_field": "007"},
            "optim": {"lr": np.float64(1e-4), "betas": (0.8, 0.9)},
            "train": {"epochs": 2},
        }
    )


def test_what_follows_a_file_replaces_its_presets_and_its_alternative_keys(capsys):
    Path("my.yaml").write_text(FILE)
    later = ["strategy=ddp", "train.steps=5", "model.architecture.num_hidden_layers=2"]
    expected = load_config([*(key for key in KEYS if key != "strategy=zero1"), *later])
    assert load_config(["my.yaml", *later]) == expected
    as_dict = {"strategy": "ddp", "train.steps": 5, "model.architecture.num_hidden_layers": 2}
    assert load_config(["my.yaml", as_dict]) == expected
    runs = printed(capsys, "plan", "my.yaml", "-m", "optim.lr=0.1,0.2", "run.dir=out")
    found = [(c["optim"]["lr"], c["strategy"]["zero"], Path(c["run"]["dir"]).name) for c in runs]
    assert found == [(0.1, 1, "0"), (0.2, 1, "1")]


def test_only_a_file_has_interpolations(monkeypatch):
    monkeypatch.setenv("FIELD", "body")
    Path("my.yaml").write_text("data.text_field: ${oc.env:FIELD}")
    assert load_config("my.yaml").data.text_field == "body"
    config = load_config({"data.text_field": r"\${x}", "checkpoint.load": UPath("s3://b/run")})
    assert (config.data.text_field, config.checkpoint.load) == (r"\${x}", "s3://b/run")


def test_a_prompt_with_a_url_is_saved_as_it_is():
    prompts = ["What is at https://host/find?q=gulls now?"]
    saved = yaml.safe_load(to_yaml(load_config({"log.samples": prompts})))
    assert saved["log"]["samples"] == prompts


def test_a_printed_config_a_defaults_list_and_a_custom_preset(capsys):
    keys = ["model=llama3_8b", "strategy=zero1"]
    Path("printed.yaml").write_text(yaml.safe_dump(printed(capsys, *keys)[0]))
    Path("list.yaml").write_text("defaults: [config, {override strategy: zero1}, _self_]")
    assert load_config("printed.yaml") == load_config(["list.yaml", keys[0]]) == load_config(keys)
    presets = Path(__file__).parents[2] / "examples/presets"
    config = load_config({"experiment": "wider", "train.steps": 7}, config_dir=presets)
    assert (config.train.steps, config.optim.warmup_steps, config.strategy.zero) == (7, 5, 1)


@pytest.mark.usefixtures("earlier_run")
def test_a_resume_takes_only_the_keys_that_the_file_has():
    Path("my.yaml").write_text("run.dir: run\ntrain.epochs: 3")
    config = load_config("my.yaml")
    assert (config.train.steps, config.train.epochs, config.strategy.tp) == (None, 3, 4)
    with pytest.raises(UserError, match="has 3, and this asks for 0"):
        load_config(["my.yaml", {"train.seed": 0}])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "conf/my.yaml is empty"),
        ("optim: {lr: 1}\noptim.lr: 2", "sets optim.lr twice"),
        ("strategy: zero_1", "Did you mean zero1?"),
        ("model: Qwen/Qwen3-8B", "set model.path"),
        ("train: {stpes: 3}", "Did you mean train.steps?"),
        ("train.seed: ???", "missing value"),
        ("train: &a {steps: *a}", "contains itself"),
        ("data.path: __init__.py", "starts from the current folder.* Write conf/__init__.py"),
    ],
)
def test_a_wrong_file(text, message):
    Path("conf/my.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        load_config("conf/my.yaml")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("gone.yaml", "Cannot read gone.yaml: No such file"),
        (["a.yaml", "b.yaml"], "Give only one"),
        ("train.steps=3", "must be a list"),
        ({"train.callbacks": [UserError]}, "train.callbacks is a type.*MODULE:NAME"),
        ({"optim.lr": "1e-4"}, 'not the text "1e-4"'),
    ],
)
def test_a_wrong_argument(given, message):
    with pytest.raises(UserError, match=message):
        load_config(given)
