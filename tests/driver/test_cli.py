"""These tests cover mistakes that `train` finds only after it has imported Ray or torch."""

import shutil
import socket
from pathlib import Path

import pytest
import yaml
from ray.autoscaler._private.util import validate_config

from orchestrator import load_config
from orchestrator.cli.main import main
from orchestrator.commands import autotune, on_cluster
from orchestrator.commands.setup import train_spec
from orchestrator.data.tokens.cache import TokenCacheSpec
from orchestrator.record.folder import RunFolder
from tests.support.cli import (  # noqa: F401
    assert_exits_without_importing_torch,
    assert_rejected,
    earlier_run,
    user_folder,
)

pytestmark = pytest.mark.usefixtures("user_folder")


@pytest.fixture
def no_tokenising(monkeypatch):
    monkeypatch.setattr(train_spec, "tokenise", lambda *_: pytest.fail("it began to tokenise"))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("strategy.tp=8", "needs 8 GPUs on one node"),
        ("strategy.dp=3 strategy.tp=4", "needs 12 GPUs, and the cluster has 8"),
        ("strategy.pp=5", "the model has 4"),
        ("strategy.tp=3", "cannot split 4 attention heads"),
        ("model.architecture.hiden_size=64", "Did you mean hidden_size?"),
        ("model.architecture.hidden_act=x", "cannot be built from this config (KeyError: 'x')"),
        ("strategy.dp=3 strategy.ep=2", "strategy.ep=2 must divide strategy.dp=3"),
        ("strategy=tp_sp strategy.tp=1", "needs a TP group"),
        ("strategy.ep=2", "must divide the model's experts, and it has 0"),
        ("strategy=ddp strategy.shard=2", "needs a ZeRO stage"),
        ("strategy.pp=3 strategy.pp_schedule=interleaved", "each of 6 stages"),
        ("data.path=[é.txt,b.txt]", "é.txt does not exist"),
        ("data.path=nowhere.txt", "nowhere.txt does not exist"),
        ("elastic.min_gpus=9", "has 8 GPUs, and elastic.min_gpus is 9"),
        ("cluster.gpu_memory_gib=1e-6", "fit"),
        ("train.steps=3 train.profile_steps=4", "the last step is 3"),
        ("checkpoint.dir=conf/config.yaml/saves", "Set checkpoint.dir"),
    ],
)
def test_a_mistake_exits_2_with_its_cause_and_leaves_nothing(
    overrides, message, capsys, no_tokenising
):
    assert_rejected(overrides, message, capsys)


@pytest.mark.parametrize("command", ["train", "autotune"])
def test_a_cluster_that_does_not_answer_is_found_before_tokenising(command, capsys, no_tokenising):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        assert_rejected(f"{command} cluster.address={address}", "Cannot attach to Ray", capsys)


@pytest.mark.parametrize("words", [[], ["run.dir=new"], ["autotune"]])
def test_ctrl_c_while_the_cluster_starts_keeps_the_tokens(words, monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    for command in (on_cluster, autotune):
        monkeypatch.setattr(command, "connect", interrupted)
    Path("a.txt").write_text("Some text. " * 50)
    words = [*words, "data.path=a.txt", "strategy=ddp", "cluster.device=cpu"]
    assert main(words) == 130
    folder = Path("new" if "run.dir=new" in words else "runs")
    assert [path.name for path in folder.iterdir()] == ["tokens"]
    monkeypatch.setattr(TokenCacheSpec, "build", lambda *_: pytest.fail("it tokenised again"))
    assert main(words) == 130


@pytest.mark.parametrize("argument", ["data.path=broken.jsonl", "strategy.tp=64"])
def test_bad_data_and_an_impossible_degree_are_found_without_importing_torch(argument):
    Path("broken.jsonl").write_text("{")
    assert_exits_without_importing_torch(argument, 2)


@pytest.mark.usefixtures("earlier_run")
def test_a_second_driver_is_refused(capsys):
    with RunFolder.open("run"):
        assert main(["run.dir=run"]) == 2
    assert "still going" in capsys.readouterr().err


def test_a_copy_of_a_run_may_not_save_over_the_originals_checkpoints(capsys):
    with RunFolder.open("run") as folder:
        folder.begin(load_config(["run.dir=run", "checkpoint.dir=saves", "data.path=gone.txt"]))
    shutil.copytree("run", "copy")
    assert main(["run.dir=copy"]) == 2 and "is a copy of the run" in capsys.readouterr().err
    for words in (["run.dir=run"], ["run.dir=copy", "checkpoint.dir=own"]):
        assert main(words) == 2 and "gone.txt does not exist" in capsys.readouterr().err


def test_a_folder_that_is_not_a_run_is_not_overwritten(capsys):
    assert main(["run.dir=conf"]) == 2
    assert "config.yaml would be overwritten" in capsys.readouterr().err
    assert Path("conf/config.yaml").read_text() == "unrelated: 1"


@pytest.mark.usefixtures("earlier_run")
def test_a_run_whose_checkpoints_are_gone_does_not_start_again(capsys):
    RunFolder(Path("run")).event(9, "checkpoint", path="run/checkpoints/step-00000009")
    assert main(["run.dir=run", "cluster.device=cpu"]) == 2
    assert "would start again from step 0" in capsys.readouterr().err


def test_the_example_launcher_file_follows_rays_schema():
    file = Path(__file__).parents[2] / "examples/clusters/aws.yaml"
    validate_config(yaml.safe_load(file.read_text()) | {"cluster_synced_files": []})


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("train.patience=2", "train.patience needs held-out data"),
        ("checkpoint.keep_best=true", "checkpoint.keep_best needs held-out data"),
        ("train.patience=2 data.eval_fraction=0.1 train.eval_every_steps=0", "regular evaluations"),
        ("export.step=best", "export.step=best needs held-out data"),
        ("export.step=5", "is for the commands export and evaluate"),
        ("evaluate", "no held-out data to evaluate on"),
        ("evaluate export.step=best", "Name it with run.dir"),
        ("evaluate run.dir=nowhere data.eval_fraction=0.1", "nowhere is not a run"),
    ],
)
def test_a_mistake_about_evaluation_is_refused(overrides, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert_rejected(overrides, message, capsys)
