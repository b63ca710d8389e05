"""These tests cover the corner cases in which a parallel run could differ from one process."""

import math

import pytest
import torch
from transformers import AutoConfig
from transformers.models.llama.modeling_llama import LlamaMLP

from orchestrator.engine.callbacks import Callback
from orchestrator.engine.trainer import ControlFlags, Trainer
from orchestrator.protocol.errors import TrainingError
from orchestrator.state.manifest import read_train_state
from tests.support.ranks import on_ranks
from tests.support.reference import assert_matches, assert_same_curve, single_process
from tests.support.runs import Run, layout, random_rows, save_model
from tests.support.steps import train_steps

EVERYTHING = layout(dp=2, pp=2, tp=2, zero=1)


def test_one_rank(run, reference):
    assert_matches(run, layout(), reference)


def test_the_loss_is_one_mean_over_all_tokens(tmp_path, llama):
    rows = random_rows([4, 61])
    run = Run.create(tmp_path, llama, rows, {"train.global_batch": 2, "data.seq_len": 64})
    assert_matches(run, layout(dp=2), single_process(llama, rows))


def test_ten_rows_on_three_replicas(tmp_path, llama):
    rows = random_rows()[:10]
    run = Run.create(tmp_path, llama, rows, {"train.global_batch": 10})
    assert_matches(run, layout(dp=3, zero=1, micro_batch=2), single_process(llama, rows))


def test_a_replica_without_rows_and_fewer_micro_batches_than_stages(tmp_path, llama):
    rows = random_rows([9])
    run = Run.create(tmp_path, llama, rows, {"train.global_batch": 1})
    assert_matches(run, layout(dp=2, pp=3), single_process(llama, rows))


def test_a_micro_batch_without_targets_adds_nothing(tmp_path, llama):
    rows = random_rows([8, 12, 10])
    rows[0]["labels"] = [-100] * 8
    rows[1]["labels"] = [-100] * 7 + rows[1]["input_ids"][7:]
    run = Run.create(tmp_path, llama, rows, {"train.global_batch": 3})
    assert_matches(run, layout(tp=2, micro_batch=1), single_process(llama, rows))


def test_clipping_uses_one_norm_over_the_whole_model(tmp_path, llama):
    # Adam hides the gradient's scale, unless the clipped gradient is small beside its epsilon.
    expected = single_process(llama, random_rows(), rates=[0.01] * 3, clip=1e-4)
    run = Run.create(tmp_path, llama, random_rows(), {"optim.clip": 1e-4, "optim.lr": 0.01})
    assert_matches(run, EVERYTHING, expected)


def test_untied_embeddings_biases_and_one_kv_head(tmp_path):
    changes = {"tie_word_embeddings": False, "attention_bias": True, "mlp_bias": True}
    model = save_model(tmp_path / "m", num_key_value_heads=1, pad_token_id=200, **changes)
    rows = [*random_rows()[:10], {"input_ids": [200, 3, 200, 7]}]
    assert_matches(Run.create(tmp_path, model, rows), EVERYTHING, single_process(model, rows))


def test_packed_documents_do_not_see_each_other(tmp_path, llama, reference):
    run = Run.create(tmp_path, llama, random_rows(), {"data.pack": True, "train.global_batch": 7})
    assert_matches(run, layout(pp=2, tp=2), reference)  # The 11 documents fill 7 rows.


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        ("constant", [1, 2, 2, 2, 2]),
        ("linear", [1, 2, 2, 1.5, 1]),
        ("cosine", [1, 2, 2, 1.625, 0.875]),
    ],
)
def test_schedules(tmp_path, llama, schedule, rates):
    settings = {"optim.schedule": schedule, "optim.warmup_steps": 2, "train.steps": 5}
    settings |= {"optim.lr": 2e-3, "optim.min_lr": 5e-4, "train.global_batch": 2}
    rows = random_rows([9, 14])
    expected = single_process(llama, rows, rates=[rate / 1000 for rate in rates])
    assert_matches(Run.create(tmp_path, llama, rows, settings), layout(), expected)


def _after_a_step(grid, spec, wanted):
    trainer = Trainer(spec, grid)
    trainer.restore(None)
    trainer.step(ControlFlags())
    return [
        shard.data.tolist()
        for shard in trainer.state_shards(optimizer=False)
        if shard.name == wanted
    ]


def test_tied_embeddings_stay_equal(run):
    first, _, last = on_ranks(
        layout(pp=3), _after_a_step, run.spec, "model.model.embed_tokens.weight", shared=True
    )
    assert first and first == last


def test_weights_from_the_seed_are_the_same_under_every_layout(tmp_path, llama):
    AutoConfig.from_pretrained(llama).save_pretrained(tmp_path / "config")
    settings = {"optim.lr": 0.0, "train.steps": 1, "train.global_batch": 2}
    found = {}
    for name, how, seed in [("one", layout(), 0), ("split", EVERYTHING, 0), ("other", layout(), 1)]:
        run = Run.create(
            tmp_path / name, tmp_path / "config", random_rows(), settings | {"train.seed": seed}
        )
        run.train(how)
        found[name] = run.weights()
    torch.testing.assert_close(found["split"], found["one"], atol=0, rtol=0)

    matrices = [w for name, w in found["one"].items() if w.ndim == 2 and "lm_head" not in name]
    starts = [half[0, 0].item() for matrix in matrices for half in matrix.chunk(2)]
    assert len(set(starts)) == len(starts)
    assert all(matrix.std().item() == pytest.approx(0.02, rel=0.15) for matrix in matrices)
    assert found["one"]["model.norm.weight"].eq(1).all()
    assert not found["other"]["lm_head.weight"].equal(found["one"]["lm_head.weight"])


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("how", [layout(), EVERYTHING], ids=str)
def test_half_precision_tracks_fp32(tmp_path, llama, reference, precision, how):
    metrics = Run.create(tmp_path, llama, random_rows(), {"train.precision": precision}).train(how)
    assert_same_curve(metrics, reference[0], tolerance=4 * 2**-8)  # This is bf16's rounding error.
    assert metrics[0]["loss"] != pytest.approx(reference[0][0]["loss"], abs=1e-6)


def test_small_updates_reach_the_master_weights_in_bf16(tmp_path, llama):
    settings = {"train.precision": "bf16", "optim.lr": 1e-6, "train.steps": 1}
    run = Run.create(tmp_path, llama, random_rows(), settings)
    run.train(layout(dp=2, zero=1))
    before = single_process(llama, random_rows(), rates=[0.0])[1]["model.norm.weight"]
    moved = (run.weights()["model.norm.weight"] - before).abs()
    assert moved.median().item() == pytest.approx(1e-6, rel=0.2)  # Near 1, bf16's spacing is 0.008.


class PoisonStep2(Callback):
    """Makes one gradient infinite in `steps`, on the last rank only and after it is reduced."""

    steps = range(2, 3)

    def on_start(self, trainer):
        reducer = trainer.stages[-1].grad_reducer
        end_step = reducer.end_step

        def poisoned():
            end_step()
            if trainer.state.step + 1 in self.steps:
                trainer.param_states[-2].gradient.fill_(math.inf)

        if trainer.grid.rank == trainer.grid.layout.gpus - 1:
            reducer.end_step = poisoned


class PoisonFromStep2(PoisonStep2):
    steps = range(2, 100)


POISON_STEP_2 = {"train.callbacks": f"{__name__}:PoisonStep2"}
POISON_FROM_STEP_2 = {"train.callbacks": f"{__name__}:PoisonFromStep2"}


def test_every_rank_skips_a_gradient_that_is_not_finite(tmp_path, llama, reference):
    run = Run.create(tmp_path, llama, random_rows(), {"train.steps": 4} | POISON_STEP_2)
    metrics = run.train(layout(dp=2, pp=2, zero=1))
    assert [line.get("skipped", False) for line in metrics] == [False, True, False, False]
    assert_same_curve([metrics[0], *metrics[2:]], reference[0])
    torch.testing.assert_close(run.weights(), reference[1], atol=2e-4, rtol=0)


def test_the_loss_scale_halves_and_carries_over(tmp_path, llama):
    run = Run.create(tmp_path, llama, random_rows(), {"train.precision": "fp16"} | POISON_STEP_2)
    first = run.train(layout(dp=2, zero=1), until=2)
    assert read_train_state(run.spec.checkpoint_dir.latest()).updates == 1
    scales = [line["loss_scale"] for line in first + run.train(layout(tp=2))]
    assert scales == [65536, 65536, 32768]


def _layer_outputs(grid, spec):
    trainer = Trainer(spec, grid)
    trainer.restore(None)
    seen = []
    trainer.stages[0].layers[-1].register_forward_hook(
        lambda _m, _a, out: seen.append(out.tolist())
    )
    trainer.step(ControlFlags())
    return seen


def test_dropout_differs_between_replicas_and_agrees_within_a_tp_group(tmp_path):
    model = save_model(tmp_path / "m", "gpt2", resid_pdrop=0.3, attn_pdrop=0.3, n_inner=45)
    run = Run.create(tmp_path, model, random_rows([12]) * 4, {"train.global_batch": 4})
    ranks = on_ranks(layout(dp=2, tp=2, micro_batch=1), _layer_outputs, run.spec, shared=True)
    assert ranks[0] == ranks[1] and ranks[2] == ranks[3]
    assert len({str(output) for output in ranks[0] + ranks[2]}) == 4


def test_labels_are_shifted_before_cp_splits_them_and_a_slice_may_have_none(tmp_path, llama):
    rows = random_rows([16, 16])
    for row in rows:  # The only target is the first token of the second CP slice.
        row["labels"] = [
            token if index == 8 else -100 for index, token in enumerate(row["input_ids"])
        ]
    run = Run.create(tmp_path, llama, rows, {"train.global_batch": 2})
    assert_matches(run, layout(cp=2), single_process(llama, rows))


def test_norms_under_sp_and_per_head_norms_have_their_gradients_summed(tmp_path):
    model = save_model(tmp_path / "m", "qwen3", num_key_value_heads=1)
    run = Run.create(tmp_path, model, random_rows())
    how = layout(tp=2, sequence_parallel=True)
    assert_matches(run, how, single_process(model, random_rows()))


def test_expert_gradients_are_not_scaled_and_most_experts_get_no_token(tmp_path):
    model = save_model(tmp_path / "m", "mixtral", num_local_experts=16, num_experts_per_tok=1)
    rows = random_rows([2, 3])
    run = Run.create(tmp_path, model, rows, {"train.global_batch": 2})
    assert_matches(run, layout(dp=4, ep=4, zero=2), single_process(model, rows))


@pytest.mark.parametrize("offload", ["cpu", "disk"])
def test_offload_has_every_micro_batch_in_the_update(run, reference, offload):
    assert_matches(run, layout(zero=3, offload=offload, micro_batch=3), reference)


def _buffers(grid, spec):
    return Trainer(spec, grid).stages[0].model.model.rotary_emb.inv_freq.tolist()


def test_rotary_frequencies_are_filled_in_on_every_stage(run):
    expected = pytest.approx([10_000 ** (-n / 4) for n in range(4)])
    assert on_ranks(layout(pp=2), _buffers, run.spec, shared=True) == [expected, expected]


def _branch(_grid=None):
    """Only rows of more than 10 tokens go through the feed-forward blocks."""
    forward = LlamaMLP.forward
    LlamaMLP.forward = lambda mlp, x: forward(mlp, x) if x.shape[1] > 10 else x * 0


@pytest.mark.parametrize("zero", [0, 3])
def test_a_branch_that_only_one_rank_takes(tmp_path, llama, monkeypatch, zero):
    rows = random_rows([5, 20])
    run = Run.create(tmp_path, llama, rows, {"train.global_batch": 2})
    monkeypatch.setattr(LlamaMLP, "forward", LlamaMLP.forward)  # This restores it after the test.
    _branch()
    expected = single_process(llama, rows)
    # A GPU pads both rows to one length, so both ranks would take the branch there.
    assert_matches(run, layout(dp=2, zero=zero), expected, before=_branch, cpu=True)


def test_recompute_draws_the_same_dropout_masks_again(tmp_path):
    model = save_model(tmp_path / "m", "gpt2", resid_pdrop=0.3, attn_pdrop=0.3, num_hidden_layers=2)
    spec = Run.create(tmp_path, model, random_rows(), {"train.global_batch": 4}).spec
    kept, again = (
        train_steps(layout(2, tp=2, sequence_parallel=True, recompute=recompute), spec).metrics
        for recompute in ("none", "full")
    )
    assert_same_curve(again, kept, keys=["loss", "grad_norm"])


# These tests come last, because an error on a rank ends the processes that the others share.
def test_a_streak_of_non_finite_gradients_fails_the_run_in_bf16_too(tmp_path, llama):
    settings = {"train.steps": 20, "train.precision": "bf16", "checkpoint.every_steps": 1}
    run = Run.create(tmp_path, llama, random_rows([9]), settings | POISON_FROM_STEP_2)
    with pytest.raises(TrainingError, match="5 steps in a row, up to step 6"):
        run.train(layout(pp=2))
    assert list(run.spec.checkpoint_dir.folder.iterdir()) == [
        run.spec.checkpoint_dir.staging_dir(1, "test")
    ]


def test_a_run_that_ends_in_a_streak_is_not_done(tmp_path, llama):
    run = Run.create(tmp_path, llama, random_rows([9]), POISON_FROM_STEP_2)
    with pytest.raises(TrainingError, match="2 steps in a row, up to step 3"):
        run.train(layout())
