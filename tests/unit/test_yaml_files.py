"""Config files, presets and catalogues as people save them give the same result, or a message."""

from pathlib import Path

import pytest

from orchestrator import UserError, load_config
from orchestrator.cli.main import main
from orchestrator.config.catalogue import Catalogue
from tests.support.cli import user_folder  # noqa: F401

pytestmark = pytest.mark.usefixtures("user_folder")


def load(text):
    Path("conf/mine.yaml").write_bytes(text)
    return load_config(config_dir="conf", config_name="mine")


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_files_saved_on_windows(encoding, newline):
    Path("conf/experiment").mkdir()
    for name, text in {
        "experiment/e": "# @package _global_\n# @author Zoë Doe\ntrain:\n  steps: 7\n",
        "mine": "optim:\n  lr: 1e-4\nlora:\n  # rank: 8\nmodel:\n  revision: null\n",
        "gpus": "é1: {memory_gb: 24, tensor_tflops: 165, memory_gb_s: 1e3}\n",
    }.items():
        Path(f"conf/{name}.yaml").write_text(text, encoding, newline=newline)
    config = load_config(["+experiment=e", "strategy=ddp"], config_dir="conf", config_name="mine")
    assert config == load_config(["train.steps=7", "optim.lr=1e-4", "strategy=ddp"])
    assert Catalogue("conf/gpus.yaml")["é1"].memory_gb_s == 1000


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"train:\n\tsteps: 7", "Line 2 of .*mine.yaml is not YAML: it has a tab"),
        (b"train: {steps: 7}\ntrain: {seed: 1}", "Line 2 of .*: train is given twice"),
        (b"data:\n  path: 'a\n\n", "mine.yaml is not YAML: .* from line 2"),
        (b"# caf\xe9\ntrain: {steps: 7}", "mine.yaml is not UTF-8 text"),
        (b"", "mine.yaml is empty"),
        (b"- train.steps=7", "mine.yaml holds a list"),
        (b"train.steps=7", "mine.yaml holds plain text"),
        (b"strategy: ddp", r"defaults: \[config, {override strategy: NAME}, _self_\]"),
        (b"model: {name: Qwen/Qwen3-8B}", "model.path for a Hugging Face id"),
        (b"train: 7", "train must hold keys, not 7"),
        (b"defaults: [_self_]", "No model is chosen"),
        (b"defaults: config", "defaults must be a list"),
    ],
)
def test_a_wrong_file_is_refused_with_its_cause(text, message):
    with pytest.raises(UserError, match=message):
        load(text)


def test_a_printed_config_is_a_config_file(capsys):
    keys = ["model.path=org/name", "strategy=zero1", "data.text_field='007'"]
    assert main([*keys, "--cfg", "job"]) == 0
    assert load(capsys.readouterr().out.encode()) == load_config(keys)


def test_a_gpu_that_a_catalogue_lists_twice_is_refused():
    Path("gpus.yaml").write_text("a: {memory_gb: 24, tensor_tflops: 1, memory_gb_s: 1}\n" * 2)
    with pytest.raises(UserError, match=r"Line 2 of .*: a is given twice"):
        Catalogue("gpus.yaml")
