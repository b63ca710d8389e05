import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from orchestrator import UserError, load_config
from orchestrator.cli.main import main
from orchestrator.config.compose import sweep
from orchestrator.config.values import KEYS, changed
from orchestrator.record.folder import RunFolder


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    """In a folder with a conf/ of the user's own, which must not hide ours."""
    (tmp_path / "conf").mkdir()
    (tmp_path / "conf/__init__.py").touch()
    (tmp_path / "conf/config.yaml").write_text("unrelated: 1")
    monkeypatch.chdir(tmp_path)


def test_a_plus_changes_nothing():
    plain = load_config(["strategy=dp_pp_tp_zero1", "train.steps=1e3", "optim.betas=[0.8,0.9]"])
    assert plain == load_config(
        ["+strategy=dp_pp_tp_zero1", "+train.steps=1000", "++optim.betas=[0.8,0.9]"]
    )
    assert (plain.strategy.zero, plain.train.steps, plain.optim.betas) == (1, 1000, (0.8, 0.9))


@pytest.mark.parametrize("name", ["007", "my data (1), é=2.txt", "a#b'c\"d\\e", "true"])
def test_a_path_is_taken_as_it_is_typed(name, tmp_path):
    assert load_config([f"data.path={name}"]).data.path == str(tmp_path / name)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("train.step=3", "no key train.step. Did you mean train.steps?"),
        ("+train.stpes=3", "Did you mean train.steps?"),
        ("lr=0.1", "Did you mean optim.lr?"),
        ("+stratgy=ddp", "Did you mean strategy?"),
        ("+strategy=zero_1", "Did you mean zero1?"),
        ("model=org/name", "set model.path"),
        ("train.steps=-1", "train.steps must be a whole number of at least 1 or null, not -1"),
        ("train.steps=2.5", "whole number"),
        ("train.steps=true", "whole number"),
        ("optim.lr=nan", "optim.lr must be a number of at least 0 or auto"),
        ("optim.betas=[0.9]", "a list of 2"),
        ("optim.schedule=cosin", "constant or linear or cosine"),
        ("optim.lr=1e-5 optim.min_lr=1e-4", "above optim.lr"),
        ("train.steps=1 train.epochs=1", "Set only one"),
        ("model=tiny model.path=x", "Set only one"),
        ("train.steps=1,2", "--multirun"),
        ("train.steps=[", "Cannot read train.steps=["),
        ("run.dir=gs://bucket/run", "not the URL"),
        ("trian", "neither a command nor key=value"),
        ("strategy.tp=8", "needs 8 GPUs on one node"),
        ("strategy.dp=3 strategy.tp=4", "needs 12 GPUs, and the cluster has 8"),
        ("strategy.pp=5", "the model has 4"),
        ("strategy.tp=3", "cannot split 4 attention heads"),
        ("model.architecture.hiden_size=64", "Did you mean hidden_size?"),
        ("strategy.dp=3 strategy.ep=2", "strategy.ep=2 must divide strategy.dp=3"),
        ("strategy=tp_sp strategy.tp=1", "needs a TP group"),
        ("strategy.ep=2", "must divide the model's experts, and it has 0"),
        ("strategy=ddp strategy.shard=2", "needs a ZeRO stage"),
        ("strategy.pp=3 strategy.pp_schedule=interleaved", "each of 6 stages"),
        ("data.path=[é.txt,b.txt]", "é.txt does not exist"),
        ("data.path=nowhere.txt", "nowhere.txt does not exist"),
    ],
)
def test_a_mistake_exits_2_with_its_cause_and_leaves_nothing(overrides, message, capsys):
    assert main([*overrides.split(), "cluster.device=cpu"]) == 2
    assert message in capsys.readouterr().err
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    "arguments", ["--help", "train.step=1", "data.path=broken.jsonl", "strategy.tp=64"]
)
def test_help_and_mistakes_do_not_wait_for_torch(arguments):
    Path("broken.jsonl").write_text("{")
    command = [sys.executable, "-X", "importtime", "-m", "orchestrator", arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == (0 if arguments == "--help" else 2)
    assert "Traceback" not in done.stderr
    assert not [line for line in done.stderr.splitlines() if line.endswith(" torch")]


def test_presets_of_the_users_own(tmp_path, capsys):
    for name, text in {
        "strategy/wide": "defaults: [dp_tp, _self_]\nname: wide\ntp: 4",
        "experiment/short": "# @package _global_\ntrain: {steps: 7, seed: '${train.steps}'}",
        "mine": "defaults: [config, _self_]\noptim: {lr: 1e-4}",
    }.items():
        (file := tmp_path / f"my presets/{name}.yaml").parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
    flags = ["--config-dir", "my presets", "--config-name", "mine", "--cfg", "job"]
    assert main(["train", "+strategy=wide", *flags, "+experiment=short"]) == 0
    config = yaml.safe_load(capsys.readouterr().out)
    assert (config["strategy"]["tp"], config["strategy"]["uses"]) == (4, ["dp", "tp"])
    assert (config["train"]["seed"], config["optim"]["lr"]) == (7, 1e-4)


def test_a_sweep_has_every_combination_each_in_its_own_folder(capsys, tmp_path):
    assert len(sweep(["train.seed=range(3)", "+strategy=ddp,tp", "optim.betas=[0.1,0.2]"])) == 6
    assert main(["-m", "optim.lr=0.1,0.2", "run.dir=out", "--cfg", "job"]) == 0
    runs = [
        (c["optim"]["lr"], c["run"]["dir"]) for c in yaml.safe_load_all(capsys.readouterr().out)
    ]
    assert runs == [(0.1, str(tmp_path / "out/0")), (0.2, str(tmp_path / "out/1"))]


def test_the_manual_lists_every_key():
    manual = (Path(__file__).parents[1] / "docs/keys.md").read_text()
    assert [key for key in KEYS if f"`{key}`" not in manual] == []


class TestResuming:
    @pytest.fixture(autouse=True)
    def earlier(self, elsewhere):
        words = "strategy=dp_tp strategy.tp=4 train.steps=9 train.seed=3 train.max_minutes=1"
        config = load_config([*words.split(), "run.dir=run", "optim.lr=0.5"])
        with RunFolder.open("run") as folder:
            folder.begin(changed(config, {"train.precision": "fp32", "data.seq_len": 64}))

    def test_the_folder_alone_is_enough(self):
        config = load_config(["run.dir=run"])
        assert (config.strategy.tp, config.train.seed, config.optim.lr) == (4, 3, 0.5)
        assert config.train.max_minutes is None

    def test_naming_a_preset_drops_the_pins(self):
        assert load_config(["run.dir=run", "strategy=auto"]).strategy.tp == "auto"
        assert load_config(["run.dir=run", "strategy.dp=2"]).strategy.tp == 4

    def test_the_length_can_change(self):
        train = load_config(["run.dir=run", "train.epochs=2", "train.precision=auto"]).train
        assert (train.steps, train.epochs, train.precision) == (None, 2, "fp32")

    @pytest.mark.parametrize(
        ("override", "message"),
        [
            ("train.seed=0", "has 3, and this asks for 0"),
            ("train.global_batch=8", "has 16, and this asks for 8"),
            ("train.precision=bf16", "has fp32, and this asks for bf16"),
            ("data.seq_len=32", "has 64, and this asks for 32"),
            ("data.path=other.txt", "has null, and this asks for .*other.txt"),
            ("model.path=org/name", "has null, and this asks for org/name"),
            ("model.architecture.hidden_size=64", "128.*64"),
        ],
    )
    def test_what_makes_the_run_cannot_change(self, override, message):
        with pytest.raises(UserError, match=message):
            load_config(["run.dir=run", override])

    def test_a_second_driver_is_refused(self, capsys):
        with RunFolder.open("run"):
            assert main(["run.dir=run"]) == 2
        assert "still going" in capsys.readouterr().err

    def test_a_folder_that_is_no_run_is_not_overwritten(self, capsys):
        assert main(["run.dir=conf"]) == 2
        assert "config.yaml would be overwritten" in capsys.readouterr().err
        assert Path("conf/config.yaml").read_text() == "unrelated: 1"

    def test_a_file_may_set_a_key_back_to_its_default(self):
        Path("conf/experiment").mkdir()
        Path("conf/experiment/e.yaml").write_text("# @package _global_\ntrain: {seed: 0}")
        with pytest.raises(UserError, match="has 3, and this asks for 0"):
            load_config(["run.dir=run", "experiment=e"], config_dir="conf")

    def test_a_run_whose_checkpoints_are_gone_does_not_start_again(self, capsys):
        RunFolder(Path("run")).event(9, "checkpoint", path="run/checkpoints/step-00000009")
        assert main(["run.dir=run", "cluster.device=cpu"]) == 2
        assert "would start again from step 0" in capsys.readouterr().err

    def test_a_new_export_leaves_the_users_own_files(self):
        Path("run/model").mkdir()
        for name in ("README.md", "config.json"):
            Path("run/model", name).write_text("old")
        with RunFolder(Path("run")).replacing("model") as draft:
            (draft / "config.json").write_text("new")
        found = {file.name: file.read_text() for file in Path("run/model").iterdir()}
        assert found == {"README.md": "old", "config.json": "new"}


def test_a_closed_pipe_does_not_end_the_run():
    script = "from orchestrator.record.display import Display; input(); Display().say('x'); exit(7)"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as process:
        process.stdout.close()
        process.stdin.write(b"\n")
        process.stdin.close()
    assert process.returncode == 7


def test_a_number_that_is_not_finite_is_logged_as_null_even_after_a_torn_line(tmp_path):
    (tmp_path / "run").mkdir()
    folder = RunFolder(tmp_path / "run")
    (folder.path / "metrics.jsonl").write_text('{"step": 1, "lo')
    folder.metrics({"step": 1, "loss": 2.5, "grad_norm": float("inf")})
    assert (folder.path / "metrics.jsonl").read_text().endswith('"grad_norm": null}\n')
    assert folder.loss_at(1) == 2.5
