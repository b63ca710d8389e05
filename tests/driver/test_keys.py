"""These tests cover the commands and keys that no more specific test module covers."""

import json
from unittest.mock import Mock

import pytest
import torch

from orchestrator import UserError, load_config, plan
from orchestrator.cli.main import main
from orchestrator.commands import submit
from orchestrator.commands.setup.train_spec import build_spec
from orchestrator.data.sequences import PackedDataset
from orchestrator.model.loading import find_model
from orchestrator.record.folder import RunFolder
from tests.support.data import texts_of
from tests.support.reference import assert_same_curve, single_process
from tests.support.runs import Run, layout, random_rows, save_rows


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_prepare_fills_the_cache_dir_and_a_run_takes_it(tmp_path):
    for name in "ab":
        save_rows(tmp_path / f"{name}.jsonl", [{"text": f"{name}{n}"} for n in range(4)])
    keys = ["data.path=[a.jsonl,b.jsonl]", "data.weights=[3,1]", "data.eval_fraction=0.25"]
    keys += ["data.cache_dir=cache", "data.pack=false"]
    assert main(["prepare", *keys]) == 0
    (built,) = (tmp_path / "cache").glob("[!.]*")
    config = load_config([*keys, "run.dir=run"])
    spec = build_spec(config, find_model(config.model), RunFolder(tmp_path / "run"))
    assert spec.tokens == built and texts_of(PackedDataset(built, for_eval=True)) == ["a3", "b3"]
    rows = PackedDataset(built, spec.config.data.weights).batch(1, 400, 0)
    assert sum(row.ids[1] == ord("a") for row in rows) == pytest.approx(300, abs=1)


def test_report_accepts_a_run_and_rejects_another_folder(tmp_path):
    with RunFolder.open("run") as folder:
        folder.begin(load_config(["run.dir=run"]))
    assert (main(["report", "run.dir=run"]), main(["report", "run.dir=other"])) == (0, 2)
    assert "<title>" in (tmp_path / "run/report.html").read_text()


def test_eval_every_steps(tmp_path, llama):
    held_out = str(save_rows(tmp_path / "held.jsonl", random_rows([5])))
    keys = {"data.eval_path": held_out, "train.eval_every_steps": 2, "train.steps": 5}
    metrics = Run.create(tmp_path, llama, random_rows(), keys).train(layout())
    assert [line["step"] for line in metrics if "eval_loss" in line] == [2, 4, 5]


def test_betas(tmp_path, llama, monkeypatch):
    run, adam = (
        Run.create(tmp_path, llama, random_rows(), {"optim.betas": (0.3, 0.5)}),
        torch.optim.AdamW,
    )
    monkeypatch.setattr(
        torch.optim, "AdamW", lambda groups, betas, eps: adam(groups, 0, (0.3, 0.5), eps)
    )
    assert_same_curve(run.train(layout()), single_process(llama, random_rows())[0])


def test_lora_dropout_acts_on_the_adapters_alone(tmp_path, llama):
    """An adapter's output starts at zero, so dropout changes the first gradient, not the loss."""
    pytest.importorskip("peft")
    plain, dropped = (
        Run.create(
            tmp_path / str(p), llama, random_rows(), {"lora.rank": 2, "lora.dropout": p}
        ).train(layout(), until=1)[0]
        for p in (0.0, 0.5)
    )
    assert plain["loss"] == dropped["loss"]
    assert abs(plain["grad_norm"] / dropped["grad_norm"] - 1) > 0.01


def test_fixed_degrees_and_a_described_cluster():
    def planned(*keys):
        return plan(load_config(["model=llama3_8b", "cluster.gpu=a100_80", *keys])).to_dict()

    degrees = "strategy.cp=2", "strategy.tp=2"
    for wanted in (True, False):
        found = planned(*degrees, f"strategy.sequence_parallel={wanted}")["layout"]
        assert (found["cp"], found["sequence_parallel"]) == (2, wanted)
    slow, fast = (
        planned("cluster.nodes=2", "strategy=zero3", "strategy.dp=16", f"cluster.network_gbps={n}")
        for n in (1, 400)
    )
    assert slow["step_seconds"] > 10 * fast["step_seconds"]
    offloads = (
        planned("cluster.gpus_per_node=1", f"cluster.host_memory_gib={n}") for n in (64, 999)
    )
    assert [found["layout"]["offload"] for found in offloads] == ["disk", "cpu"]


def test_the_offload_dir_takes_the_place_of_the_run_folder(tmp_path, llama):
    (tmp_path / "file").touch()
    run = Run.create(tmp_path, llama, random_rows(), {"strategy.offload_dir": f"{tmp_path}/file/x"})
    with pytest.raises(UserError, match=r"Cannot offload to .*file/x"):
        run.train(layout(offload="disk"))


def test_submit_without_waiting_and_with_packages(monkeypatch, capsys):
    monkeypatch.setattr(submit, "JobsServer", Mock(return_value=(server := Mock(address="url"))))
    assert (
        main(["submit", "submit.wait=false", "submit.pip=[dependencies,six]", "lora.rank=2"]) == 0
    )
    packages = json.dumps(server.submit.call_args.args[2]["pip"])
    assert all(name in packages for name in ("transformers", "peft", "six"))
    assert "s3fs" not in packages and "ray[" not in packages
    assert "ray job logs --follow" in capsys.readouterr().out and not server.follow.called
