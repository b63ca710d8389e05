"""The commands and keys that have no test among those of their subject."""

import json
from unittest.mock import Mock

import pytest
import torch

from orchestrator import UserError, load_config, plan
from orchestrator.cli.main import main
from orchestrator.cluster.inventory import Stock
from orchestrator.control import submit
from orchestrator.control.history import History
from orchestrator.control.prepare import prepare
from orchestrator.control.staffing import Staffing
from orchestrator.control.stop import Stop
from orchestrator.data.sequences import Sequences
from orchestrator.engine.model import find_model
from orchestrator.record.folder import RunFolder
from tests.support.data import texts_of
from tests.support.reference import assert_same_curve, single_process
from tests.support.runs import Run, layout, random_rows, save_rows


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_prepare_fills_the_cache_dir_and_a_run_takes_it(tmp_path):
    for name in "ab":
        save_rows(tmp_path / f"{name}.jsonl", [{"text": f"{name}{n}"} for n in range(4)])
    keys = ["data.path=[a.jsonl,b.jsonl]", "data.weights=[3,1]", "data.eval_fraction=0.25"]
    keys += ["data.cache_dir=cache", "data.pack=false"]
    assert main(["prepare", *keys]) == 0
    (built,) = (tmp_path / "cache").glob("[!.]*")
    config = load_config([*keys, "run.dir=run"])
    job = prepare(config, find_model(config.model), RunFolder(tmp_path / "run"))
    assert job.tokens == built and texts_of(Sequences(built, held_out=True)) == ["a3", "b3"]
    rows = Sequences(built, job.config.data.weights).batch(1, 400, 0)
    assert sum(row.ids[1] == ord("a") for row in rows) == pytest.approx(300, abs=1)


def test_report_of_a_run_and_of_a_folder_that_is_none(tmp_path):
    with RunFolder.open("run") as folder:
        folder.begin(load_config(["run.dir=run"]))
    assert (main(["report", "run.dir=run"]), main(["report", "run.dir=."])) == (0, 2)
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
    """They begin at nothing, so the first loss is the model's own."""
    pytest.importorskip("peft")
    plain, dropped = (
        Run.create(
            tmp_path / str(p), llama, random_rows(), {"lora.rank": 2, "lora.dropout": p}
        ).train(layout(), until=1)[0]
        for p in (0.0, 0.5)
    )
    assert plain["loss"] == dropped["loss"]
    assert abs(plain["grad_norm"] / dropped["grad_norm"] - 1) > 0.01


def test_pins_and_a_described_cluster():
    def planned(*keys):
        return plan(load_config(["model=llama3_8b", "cluster.gpu=a100_80", *keys])).to_dict()

    pins = "strategy.cp=2", "strategy.tp=2"
    for wanted in (True, False):
        found = planned(*pins, f"strategy.sequence_parallel={wanted}")["layout"]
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


@pytest.mark.parametrize(("queue_seconds", "requests"), [(30, [2]), (0, [10])])
def test_the_wait_for_gpus_asks_for_them_and_ends_at_its_timeout(
    monkeypatch, queue_seconds, requests
):
    monkeypatch.setattr("orchestrator.control.staffing.ask_autoscaler", (asked := []).append)
    monkeypatch.setattr("orchestrator.control.staffing.QUEUE_SECONDS", queue_seconds)
    config = load_config(["elastic.min_gpus=2", "elastic.wait_timeout_s=0.2"])
    scout = Mock(stock=Stock([], 8, {}, taken=8), heard_from=list)
    staffing = Staffing(config, Mock(), Mock(review=lambda _: []), scout, History(), Mock())
    with pytest.raises(UserError, match=r"min_gpus is 2.*wait_timeout_s=0\.2"):
        staffing.next_plan(Stop(None), Mock(), Mock())
    assert asked == requests


def test_submit_without_waiting_and_with_packages(monkeypatch, capsys):
    monkeypatch.setattr(submit, "JobsServer", Mock(return_value=(server := Mock(address="url"))))
    assert (
        main(["submit", "submit.wait=false", "submit.pip=[dependencies,six]", "lora.rank=2"]) == 0
    )
    packages = json.dumps(server.submit.call_args.args[2]["pip"])
    assert all(name in packages for name in ("transformers", "peft", "six"))
    assert "s3fs" not in packages and "ray[" not in packages
    assert "ray job logs --follow" in capsys.readouterr().out and not server.follow.called
