"""These tests compare LoRA with `peft`'s layers, which are trained in a single process."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from orchestrator.commands.setup.train_spec import initial_weights_of
from orchestrator.config.schema import LoraConfig
from orchestrator.config.values import with_overrides
from orchestrator.engine.trainer import Trainer
from orchestrator.model.adapter_export import save_adapter
from orchestrator.model.adapters import find_adapters
from orchestrator.model.export import write_adapter
from orchestrator.record.folder import RunFolder
from orchestrator.state.checkpoint import Checkpoint
from orchestrator.state.initial_weights import InitialWeights
from strategies import UserError
from tests.support.memory import peaks
from tests.support.ranks import on_ranks
from tests.support.reference import assert_same_curve, assert_same_weights, single_process
from tests.support.runs import Run, layout, random_rows, save_model

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
SHARED_EXPERT = {"num_experts": 4, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8}
LORA = {"lora.rank": 3, "lora.alpha": 24}
ONE_RANK = layout(micro_batch=11)


def with_adapter(model, adapter):
    base = AutoModelForCausalLM.from_pretrained(model)
    return peft.PeftModel.from_pretrained(base, adapter, is_trainable=True)


def train_with_peft(run):
    """Returns the curve and the model that `peft` gets from the run's initial adapters."""
    start, folder = run.spec.initial_weights, run.folder / "first"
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
    model = save_model(tmp_path / "base", family, num_hidden_layers=2)
    run = Run.create(tmp_path, model, random_rows(), LORA)
    curve, trained = train_with_peft(run)
    assert_same_curve(run.train(layout(2, micro_batch=4, **fields)), curve)

    (adapter := tmp_path / "adapter").mkdir()
    checkpoint = run.spec.checkpoint_dir.latest()
    write_adapter(
        run.model, run.spec.initial_weights, checkpoint, run.spec.config, adapter, for_chat=False
    )
    assert_same_weights(with_adapter(model, adapter).state_dict(), trained.state_dict())
    assert_same_weights(run.weights(), trained.merge_and_unload().state_dict())
    assert all(".lora_" in name for name in Checkpoint(checkpoint).shapes())


@pytest.mark.parametrize(
    ("family", "sizes", "targets"),
    [
        ("phimoe", {"num_local_experts": 4}, "all-linear"),  # Its router is a linear layer.
        ("mamba", {}, "all-linear"),
        ("qwen2_moe", SHARED_EXPERT, "all-linear"),
        ("qwen2_moe", SHARED_EXPERT, ["q_proj", "up_proj"]),
    ],
)
def test_peft_loads_just_the_adapters_of_odd_families(tmp_path, family, sizes, targets):
    model = save_model(tmp_path / "base", family, num_hidden_layers=2, **sizes)
    config = AutoConfig.from_pretrained(model)
    lora = find_adapters(LoraConfig(rank=2, targets=targets), config)
    save_adapter(
        lora, config, InitialWeights(config, model, 0, (), lora).open(), tmp_path, None, None
    )
    loaded = with_adapter(model, tmp_path)
    assert sum(p.requires_grad for p in loaded.parameters()) == 2 * len(lora.targets)
    assert loaded(torch.tensor([[1, 2]])).logits.isfinite().all()


def test_a_run_keeps_the_adapters_that_it_has_saved(tmp_path, llama):
    run = Run.create(tmp_path, llama, random_rows(), LORA | {"lora.targets": ["up_proj"]})
    run.train(ONE_RANK, until=1)
    changed_config = with_overrides(run.spec.config, {"lora.targets": ["q_proj"]})
    start = initial_weights_of(
        changed_config, run.model, RunFolder(tmp_path / "unused"), run.spec.checkpoint_dir
    )
    assert sorted(start.lora.targets) == sorted(run.spec.initial_weights.lora.targets)


def _frozen_dtypes_and_saved_names(grid, spec):
    trainer = Trainer(spec, grid)
    dtypes = {w.parameter.dtype for stage in trainer.stages for w in stage.frozen_base}
    return dtypes, {shard.name.rpartition(".")[2] for shard in trainer.state_shards()}


def test_in_bf16_it_resumes_under_another_layout_and_keeps_no_frozen_weight(tmp_path, llama):
    chosen = {"train.precision": "bf16", "lora.targets": r".*\.[34]\..*(q|down)_proj"}
    run = Run.create(tmp_path, llama, random_rows(), LORA | chosen)
    metrics = run.train(layout(dp=2, zero=3, micro_batch=3), until=1) + run.train(
        layout(pp=2, micro_batch=6)
    )
    assert_same_curve(metrics, train_with_peft(run)[0], tolerance=4 * 2**-8)
    assert on_ranks(layout(), _frozen_dtypes_and_saved_names, run.spec) == [
        ({torch.bfloat16}, {"lora_A", "lora_B"})
    ]
    saved = json.loads((tmp_path / "first/adapter_config.json").read_text())
    assert len(saved["target_modules"]) == 4
    assert len(saved) == 12  # An older `peft` rejects the fields that were added since.


def test_the_planner_knows_its_memory(tmp_path):
    model = save_model(tmp_path / "m", hidden_size=256, intermediate_size=768, num_hidden_layers=10)
    settings = {"train.global_batch": 2, "cluster.gpu_memory_gib": 1, "train.precision": "bf16"}
    run = Run.create(tmp_path, model, random_rows([4] * 2), settings | LORA | {"data.seq_len": 4})
    unsharded, sharded = peaks(
        run, layout(10, micro_batch=1), layout(10, dp=2, zero=3, micro_batch=1)
    )
    bf16_bytes = 2 * 8.0e6
    assert unsharded * 2**30 < 1.3 * bf16_bytes and sharded < unsharded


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

    run.train(ONE_RANK)
    curve, _ = single_process(loaded(run.weights()), random_rows())
    assert_same_curve(new("full", run).train(layout(pp=2, micro_batch=6)), curve)

    lora_run = new("lora", run, LORA)
    assert lora_run.train(ONE_RANK)[0]["loss"] == pytest.approx(curve[0]["loss"], abs=1e-5)
    assert torch.equal(*(one.weights()["model.norm.weight"] for one in (lora_run, run)))
    shutil.rmtree(run.spec.checkpoint_dir.folder)
    continued = new("further", lora_run, LORA | {"train.seed": 5})
    curve, _ = single_process(loaded(lora_run.weights()), random_rows(), steps=1)
    assert continued.train(ONE_RANK)[0]["loss"] == pytest.approx(curve[0]["loss"], abs=1e-5)
    run.train(ONE_RANK)
    with pytest.raises(UserError, match="holds only adapters"):
        new("a", lora_run)
    with pytest.raises(
        UserError, match=r"another model: .*lora_A as \(3, 44\), and this model has \(4,"
    ):
        new("b", lora_run, {"lora.rank": 4})
    with pytest.raises(UserError, match=r"another model: it has model\.layers\.4"):
        new("c", run, model=save_model(tmp_path / "short", num_hidden_layers=4))
    with pytest.raises(UserError, match="holds no checkpoint"):
        new("d", replace(run, folder=llama))
