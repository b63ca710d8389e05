"""LoRA against `peft`'s own layers, trained in one process."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from orchestrator.config.schema import LoraConfig
from orchestrator.config.values import changed
from orchestrator.control.prepare import start_of
from orchestrator.engine.adapters import find_adapters, save_adapter
from orchestrator.engine.results import write_adapter
from orchestrator.engine.trainer import Trainer
from orchestrator.record.folder import RunFolder
from orchestrator.state.checkpoint import Checkpoint
from orchestrator.state.start import Start
from strategies import UserError
from tests.engine.test_memory import peaks
from tests.support.ranks import on_ranks
from tests.support.reference import assert_same_curve, assert_same_weights, single_process
from tests.support.runs import Run, layout, random_rows, save_model

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
SHARED_EXPERT = {"num_experts": 4, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8}
LORA = {"lora.rank": 3, "lora.alpha": 24}


def with_adapter(model, adapter):
    base = AutoModelForCausalLM.from_pretrained(model)
    return peft.PeftModel.from_pretrained(base, adapter, is_trainable=True)


def as_peft_trains_it(run):
    """From the adapters that the run starts with."""
    start, folder = run.job.start, run.folder / "first"
    folder.mkdir()
    save_adapter(start.lora, start.model, start.open(), folder, None, None)
    model = with_adapter(start.weights, folder)
    return single_process(model, random_rows())[0], model


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("llama", {"dp": 2, "pp": 2, "tp": 2, "zero": 3, "recompute": "full"}),
        ("gpt2", {"tp": 2, "pp": 2, "sequence_parallel": True, "pp_schedule": "zero_bubble"}),
        ("phi3", {"tp": 4, "recompute": "selective", "offload": "disk"}),
        ("mixtral", {"dp": 2, "ep": 2, "cp": 2, "zero": 2}),
    ],
)
def test_it_gives_the_curve_the_adapter_and_the_merged_model(tmp_path, family, fields):
    model = save_model(tmp_path / "base", family)
    run = Run.create(tmp_path, model, random_rows(), LORA)
    history, trained = as_peft_trains_it(run)
    assert_same_curve(run.train(layout(**fields)), history)

    (adapter := tmp_path / "adapter").mkdir()
    checkpoint = run.job.shelf.newest()
    write_adapter(run.model, run.job.start, checkpoint, run.job.config, adapter, for_chat=False)
    assert_same_weights(with_adapter(model, adapter).state_dict(), trained.state_dict())
    assert_same_weights(run.weights(), trained.merge_and_unload().state_dict())
    assert all(".lora_" in name for name in Checkpoint(checkpoint).shapes())


@pytest.mark.parametrize(
    ("family", "sizes", "targets"),
    [
        ("phimoe", {"num_local_experts": 4}, "all-linear"),  # its router is a linear layer
        ("mamba", {}, "all-linear"),
        ("qwen2_moe", SHARED_EXPERT, "all-linear"),
        ("qwen2_moe", SHARED_EXPERT, ["q_proj", "up_proj"]),
    ],
)
def test_peft_loads_just_the_adapters_of_odd_families(tmp_path, family, sizes, targets):
    model = save_model(tmp_path / "base", family, **sizes)
    config = AutoConfig.from_pretrained(model)
    lora = find_adapters(LoraConfig(rank=2, targets=targets), config)
    save_adapter(lora, config, Start(config, model, 0, (), lora).open(), tmp_path, None, None)
    loaded = with_adapter(model, tmp_path)
    assert sum(p.requires_grad for p in loaded.parameters()) == 2 * len(lora.targets)
    assert loaded(torch.tensor([[1, 2]])).logits.isfinite().all()


def test_a_run_keeps_the_adapters_that_it_has_saved(tmp_path, llama):
    run = Run.create(tmp_path, llama, random_rows(), LORA | {"lora.targets": ["up_proj"]})
    run.train(layout(), until=1)
    today = changed(run.job.config, {"lora.targets": ["q_proj"]})
    start = start_of(today, run.model, RunFolder(tmp_path / "unused"), run.job.shelf)
    assert sorted(start.lora.targets) == sorted(run.job.start.lora.targets)


def _held(grid, job):
    trainer = Trainer(job, grid)
    dtypes = {w.parameter.dtype for stage in trainer.stages for w in stage.fixed}
    return dtypes, {box.name.rpartition(".")[2] for box in trainer.boxes()}


def test_in_bf16_it_resumes_under_another_layout_and_keeps_no_frozen_weight(tmp_path, llama):
    chosen = {"train.precision": "bf16", "lora.targets": r".*\.[34]\..*(q|down)_proj"}
    run = Run.create(tmp_path, llama, random_rows(), LORA | chosen)
    metrics = run.train(layout(dp=2, zero=3), until=1) + run.train(layout(pp=2))
    assert_same_curve(metrics, as_peft_trains_it(run)[0], tolerance=4 * 2**-8)
    assert on_ranks(layout(), _held, run.job) == [({torch.bfloat16}, {"lora_A", "lora_B"})]
    saved = json.loads((tmp_path / "first/adapter_config.json").read_text())
    assert len(saved["target_modules"]) == 4


def test_the_planner_knows_its_memory(tmp_path):
    model = save_model(tmp_path / "m", hidden_size=256, intermediate_size=768, num_hidden_layers=10)
    settings = {"train.global_batch": 2, "cluster.gpu_memory_gib": 1, "train.precision": "bf16"}
    run = Run.create(tmp_path, model, random_rows([4] * 2), settings | LORA | {"data.seq_len": 4})
    whole, sharded = peaks(run, layout(10, micro_batch=1), layout(10, dp=2, zero=3, micro_batch=1))
    assert whole * 2**30 < 1.3 * 2 * 8.0e6 and sharded < whole  # 8.0M parameters of 2 bytes


def test_a_target_that_is_not_there_lists_those_that_are(tmp_path, llama):
    with pytest.raises(UserError, match=r"has lm_head, .*: q_proj, k_proj"):
        Run.create(tmp_path, llama, random_rows(), LORA | {"lora.targets": ["q_proj", "lm_head"]})


def test_a_new_run_starts_from_a_checkpoint(tmp_path, llama, run):
    def new(name, origin, settings=None, model=llama):
        loads = {"checkpoint.load": str(origin.folder)}
        return Run.create(tmp_path / name, model, random_rows(), loads | (settings or {}))

    def loaded(weights):
        model = AutoModelForCausalLM.from_pretrained(llama)
        model.load_state_dict(weights)
        return model

    run.train(layout())
    history, _ = single_process(loaded(run.weights()), random_rows())
    assert_same_curve(new("full", run).train(layout(pp=2)), history)

    tuned = new("lora", run, LORA)
    assert tuned.train(layout())[0]["loss"] == pytest.approx(history[0]["loss"], abs=1e-5)
    assert torch.equal(*(one.weights()["model.norm.weight"] for one in (tuned, run)))
    shutil.rmtree(run.job.shelf.folder)
    further = new("further", tuned, LORA | {"train.seed": 5})
    history, _ = single_process(loaded(tuned.weights()), random_rows(), steps=1)
    assert further.train(layout())[0]["loss"] == pytest.approx(history[0]["loss"], abs=1e-5)
    run.train(layout())
    with pytest.raises(UserError, match="holds only adapters"):
        new("a", tuned)
    with pytest.raises(UserError, match=r"another model: .*lora_A as \(3, 44\), and this as \(4,"):
        new("b", tuned, {"lora.rank": 4})
    with pytest.raises(UserError, match=r"another model: it has model\.layers\.4"):
        new("c", run, model=save_model(tmp_path / "short", num_hidden_layers=4))
    with pytest.raises(UserError, match="holds no checkpoint"):
        new("d", replace(run, folder=llama))
