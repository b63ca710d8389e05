"""Families beyond the usual ones: what the check admits is exact, and the rest is refused."""

from dataclasses import replace

import pytest
import torch
from transformers import AutoConfig

from orchestrator.config.schema import StrategyConfig
from orchestrator.control.workload import workload
from orchestrator.planner.choose import choose
from orchestrator.planner.hardware import Node
from strategies import UserError, tensor
from strategies.check import LAYOUTS, Support
from strategies.skeleton import skeleton
from tests.support.reference import assert_matches, single_process
from tests.support.runs import FAMILIES, Run, layout, random_rows, save_model


def refused(config, features=LAYOUTS):
    support = Support(config)
    return {feature for feature in features if support.refusal(feature)}


@pytest.mark.parametrize("family", FAMILIES)
def test_the_usual_families_are_admitted_to_everything_at_full_width(family):
    config = AutoConfig.for_model(family, num_hidden_layers=3)
    without = set() if "num_experts_per_tok" in FAMILIES[family] else {"ep"}
    assert refused(config) == without


@pytest.mark.parametrize(
    ("family", "wrong"), [("bloom", {"packing", "cp"}), ("mamba", {"packing", "cp", "tp"})]
)
def test_what_would_differ_is_found(family, wrong):
    config = AutoConfig.for_model(family, num_hidden_layers=3)
    assert refused(config, ["training", "packing", "pp", "tp", "cp"]) == wrong


def test_a_mistake_that_shows_only_in_a_gradient_is_found(monkeypatch):
    monkeypatch.setattr(tensor, "sum_gradients_under", lambda *args, **kwargs: None)
    reason = Support(AutoConfig.for_model("qwen3", num_hidden_layers=2)).refusal("tp")
    assert reason == "it changes the gradient of model.layers.0.self_attn.q_norm.weight"


def test_it_is_never_chosen_and_is_refused_when_pinned(tmp_path):
    model = save_model(tmp_path / "m", "bloom")
    run = Run.create(tmp_path / "a", model, random_rows())
    work, nodes = workload(run.job, run.model), [Node("node", "host", 2)]
    preset = StrategyConfig(name="cp", uses=("cp",))
    plan = choose(work, nodes, preset)
    assert plan.layout.cp == 1 and "CP drops to 1, as it would not be exact" in plan.reason
    with pytest.raises(UserError, match="cp=2 is refused for this model"):
        choose(work, nodes, replace(preset, cp=2))
    packed = Run.create(tmp_path / "b", model, random_rows(), {"data.pack": True})
    with pytest.raises(UserError, match=r"Set data\.pack=false"):
        workload(packed.job, packed.model)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("olmo2", {}),  # a norm over all heads
        ("gpt_neox", {"num_key_value_heads": 4}),  # fused head by head, with parallel residuals
        ("granite", {"embedding_multiplier": 3.0, "logits_scaling": 2.0}),
    ],
)
def test_other_families(tmp_path, family, changes):
    model = save_model(tmp_path / "m", family, **changes)
    how = layout(pp=2, tp=2, zero=3, sequence_parallel=True, micro_batch=4)
    run = Run.create(tmp_path, model, random_rows())
    assert_matches(run, how, single_process(model, random_rows()))


def test_weights_that_text_never_reaches_do_not_decay(tmp_path):
    model = save_model(tmp_path / "m", "gpt2", add_cross_attention=True)
    run = Run.create(tmp_path, model, random_rows(), {"optim.weight_decay": 10.0})
    assert_matches(run, layout(dp=2, zero=2), single_process(model, random_rows(), decay=10.0))


def test_rope_that_scales_with_length_does_not_depend_on_the_micro_batch(tmp_path):
    rope = {"rope_type": "dynamic", "factor": 8.0, "rope_theta": 100.0}
    model = save_model(tmp_path / "m", max_position_embeddings=8, rope_parameters=rope)
    runs = (Run.create(tmp_path / name, model, random_rows(), {"train.steps": 1}) for name in "ab")
    norms = [
        run.train(layout(micro_batch=size))[0]["grad_norm"]
        for run, size in zip(runs, (1, 11), strict=True)
    ]
    torch.testing.assert_close(*norms, atol=1e-6, rtol=0)


def test_a_weight_for_each_head_is_not_taken_for_a_norm_over_one(tmp_path):
    sizes = {"head_dim": 4, "num_local_experts": 4, "num_experts_per_tok": 2}  # and 4 heads
    model = save_model(tmp_path / "m", "gpt_oss", **sizes)
    run = Run.create(tmp_path, model, random_rows())
    assert_matches(run, layout(tp=2, micro_batch=11), single_process(model, random_rows()))


def test_layers_that_are_skipped_at_random_are_refused(tmp_path):
    model = save_model(tmp_path / "m", "opt", layerdrop=0.2, ffn_dim=32, word_embed_proj_dim=32)
    run = Run.create(tmp_path, model, random_rows())
    with pytest.raises(UserError, match="Set layerdrop to 0"):
        workload(run.job, run.model)


def test_a_model_that_sees_its_targets_is_refused():
    encoder, decoder = (
        Support(AutoConfig.for_model("bert", num_hidden_layers=2, is_decoder=is_decoder))
        for is_decoder in (False, True)
    )
    assert "later tokens" in encoder.refusal("training") and not decoder.refusal("training")


def test_a_model_whose_layers_outgrow_the_host_is_built_without_memory():
    config = AutoConfig.for_model("mixtral", num_hidden_layers=1, num_local_experts=100_000)
    assert sum(p.numel() for p in skeleton(config).parameters()) > 10**13
