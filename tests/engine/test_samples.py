"""These tests compare the answers of `log.samples` with those of `generate` on the export."""

from dataclasses import replace
from functools import cache

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from examples import own_model
from orchestrator.data.tokenizer import ByteTokenizer
from orchestrator.engine.evaluation import evaluate
from orchestrator.engine.loop import TrainLoop
from orchestrator.engine.trainer import ControlFlags, Trainer
from orchestrator.model.export import write_model
from orchestrator.protocol.reports import CheckpointWritten, EvaluatedAtStart, StepFinished
from orchestrator.protocol.sampling import ANSWER_IDS
from strategies.verify.kv_cache import supports_kv_cache
from strategies.verify.parity import ParityChecker
from tests.support.model_folders import edit_fields
from tests.support.ranks import on_ranks
from tests.support.runs import Run, layout, random_rows, save_model

PROMPTS = ("a", "Who is it?", "The quick brown fox jumps", "123")
"""With its BOS token the third is 2 tokens short of `SEQ_LEN`."""
SEQ_LEN, ANSWER_TOKENS, LAYERS, BOS, EOS = 28, 6, 4, 256, 257
SETTINGS = {
    "data.seq_len": SEQ_LEN,
    "train.steps": 1,
    "train.global_batch": 4,
    "optim.lr": 1e-2,
    "log.samples": PROMPTS,
    "log.sample_tokens": ANSWER_TOKENS,
}
REFERENCE_KERNELS = {"train.kernels": "reference"}


def generated(folder):
    model, answers = AutoModelForCausalLM.from_pretrained(folder), []
    for prompt in PROMPTS:
        ids = torch.tensor([[BOS, *prompt.encode()]])
        most = min(ANSWER_TOKENS, SEQ_LEN - ids.shape[1])
        output = model.generate(
            ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=most
        )
        answers.append(output[0, ids.shape[1] :].tolist())
    return answers


def varied_model(folder, family="llama", generation=None, **changes):
    """Saves a model whose answers vary, and returns them. The first one ends early."""
    changes = {"tie_word_embeddings": False, "initializer_range": 0.2} | changes
    save_model(folder, family, **{"num_hidden_layers": LAYERS} | changes)
    ByteTokenizer().save(folder)
    edit_fields(folder, "generation_config.json", eos_token_id=[EOS], **generation or {})
    ends = [EOS, generated(folder)[0][2]]
    edit_fields(folder, "generation_config.json", eos_token_id=ends, _from_model_config=False)
    answers = generated(folder)
    assert len(answers[0]) <= 3 and max(map(len, answers)) == ANSWER_TOKENS
    assert len({token for answer in answers for token in answer}) > 8
    return answers


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    @cache
    def model_and_answers(family):
        folder = tmp_path_factory.mktemp(family)
        return folder, varied_model(folder, family)

    return model_and_answers


def _train(grid, spec):
    """Returns the reports, and for each forward pass of sampling whether it used the cache."""
    trainer, reports, cached = Trainer(spec, grid), [], []

    def record(_, arguments):
        if arguments[0].wants_logits:
            cached.append(arguments[0].documents.cache is not None)

    trainer.stages[0].register_forward_pre_hook(record)
    trainer.restore(None)
    TrainLoop(trainer, "test", reports.append, ControlFlags).run()
    return reports, cached


def check(folder, model, before, parallel_layout, settings=None, rows=None):
    """Trains a step, compares both sets of answers, and returns which passes used the cache."""
    run = Run.create(folder / "run", model, rows or random_rows(), SETTINGS | (settings or {}))
    reports, cached = on_ranks(parallel_layout, _train, run.spec, shared=True)[0]
    (saved,) = (report for report in reports if isinstance(report, CheckpointWritten))
    checkpoint = run.spec.checkpoint_dir.commit(saved.staging_dir, saved.state)
    (export := folder / "export").mkdir()
    write_model(run.model, run.spec.initial_weights, checkpoint, "fp32", export, for_chat=False)
    evaluations = (r for r in reports if isinstance(r, EvaluatedAtStart | StepFinished))
    after = generated(export)
    assert [report.metrics[ANSWER_IDS] for report in evaluations] == [before, after]
    assert after != before
    return cached


CASES = [
    ("llama", {"dp": 2, "pp": 2, "tp": 2, "zero": 3, "sequence_parallel": True}, {}),
    ("llama", {"pp": 2, "chunks": 2, "pp_schedule": "interleaved", "offload": "cpu"}, {}),
    ("llama", {"dp": 5, "zero": 3}, {}),  # One replica has no prompt.
    ("llama", {"cp": 2, "tp": 2, "sequence_parallel": True}, REFERENCE_KERNELS),
    ("gemma2", {"cp": 2, "pp": 2, "zero": 1, "pp_schedule": "zero_bubble"}, {}),
    ("gpt2", {"tp": 2, "recompute": "selective"}, {}),
    ("mixtral", {"dp": 2, "ep": 2, "pp": 2}, {}),
    ("mixtral", {"dp": 2, "ep": 2, "zero": 3, "micro_batch": 1}, REFERENCE_KERNELS),
]


@pytest.mark.parametrize(("family", "fields", "settings"), CASES, ids=str)
def test_the_answers_are_those_of_generate(tmp_path, models, family, fields, settings):
    cached = check(tmp_path, *models(family), layout(LAYERS, **fields), settings)
    assert set(cached) == {settings != REFERENCE_KERNELS}


def test_lora_with_a_new_token(tmp_path, models):
    """The token's row of the head is trained apart from the frozen weight."""
    new, gpipe = EOS + 2, layout(LAYERS, pp=2, tp=2, pp_schedule="gpipe")
    rows = [{"input_ids": [BOS, *prompt.encode(), new]} for prompt in PROMPTS]
    settings = {"lora.rank": 2, "model.new_tokens": "<new>", "optim.lr": 0.3}
    check(tmp_path, *models("llama"), gpipe, settings, rows)
    assert any(new in answer for answer in generated(tmp_path / "export"))


def test_fp8_gives_the_answers_of_its_bf16_export(tmp_path, models):
    answers = []
    for precision in ("fp8", "bf16"):
        settings = SETTINGS | {"train.precision": precision}
        run = Run.create(tmp_path / precision, models("llama")[0], random_rows(), settings)
        reports, _ = on_ranks(layout(LAYERS), _train, run.spec, shared=True)[0]
        answers += [r.metrics[ANSWER_IDS] for r in reports if isinstance(r, EvaluatedAtStart)]
    assert answers[0] == answers[1]


def test_all_prompts_share_their_passes(tmp_path, models):
    """Each evaluation has a pass that measures the cache, and one for each token."""
    cached = check(tmp_path, *models("llama"), layout(LAYERS, micro_batch=4))
    assert len(cached) == 2 * (1 + ANSWER_TOKENS)


def test_a_prompt_whose_cache_would_not_fit_repeats_whole_passes(tmp_path, models):
    """Without grouped queries, keys and values take twice what full recompute saves."""
    small = layout(LAYERS, micro_batch=1, recompute="full")
    assert set(check(tmp_path, *models("gpt2"), small)) == {True, False}


def test_a_model_with_convolutions_does_not_use_the_cache(tmp_path):
    kinds = ["conv", "full_attention"]
    before = varied_model(tmp_path / "model", "lfm2", num_hidden_layers=2, layer_types=kinds)
    assert set(check(tmp_path, tmp_path / "model", before, layout(2))) == {False}
    reference = ParityChecker(AutoConfig.from_pretrained(tmp_path / "model")).reference
    assert reference and not supports_kv_cache(reference)


def test_the_generation_config_applies(tmp_path, models):
    plain = models("llama")[1]
    rules = {"repetition_penalty": 0.8, "no_repeat_ngram_size": 2}
    rules |= {"suppress_tokens": plain[1][:1], "bad_words_ids": [plain[3][:1]]}
    before = varied_model(tmp_path / "model", generation=rules)
    check(tmp_path, tmp_path / "model", before, layout(LAYERS, tp=2))


def test_a_custom_model_with_a_custom_loss(tmp_path):
    keys = {"model.path": None, "model.factory": "examples.own_model:make", "optim.lr": 0}
    keys["train.loss"] = "examples.own_model:loss"
    spec = Run.create(tmp_path, "", random_rows(), SETTINGS | keys).spec
    torch.manual_seed(0)
    model, expected = own_model.make(), []
    for prompt in PROMPTS:
        ids, answer = [BOS, *prompt.encode()], []
        while len(answer) < min(ANSWER_TOKENS, SEQ_LEN - len(ids)) and EOS not in answer:
            answer.append(int(model(torch.tensor([ids + answer]))[0, -1].argmax()))
        expected.append(answer)
    reports, _ = on_ranks(layout(3, pp=2), _train, spec, shared=True)[0]
    assert reports[1].metrics[ANSWER_IDS] == expected


def _losses_with_and_without_samples(grid, spec):
    curves = []
    for sampling in (spec.sampling, None):
        trainer = Trainer(replace(spec, sampling=sampling), grid)
        trainer.restore(None)
        losses = [trainer.step(ControlFlags())[0]["loss"]]
        random_state = torch.get_rng_state()
        answers = evaluate(trainer).get(ANSWER_IDS)
        assert torch.equal(random_state, torch.get_rng_state())
        assert answers == evaluate(trainer).get(ANSWER_IDS)
        curves.append(losses + [trainer.step(ControlFlags())[0]["loss"] for _ in range(2)])
    return curves


def test_dropout_and_scaled_rope_reach_training_and_not_the_answers(tmp_path):
    """Training scales for 256 tokens, and `generate` does not scale below 28."""
    rope = {"rope_type": "dynamic", "factor": 8.0, "rope_theta": 100.0}
    changes = {"rope_parameters": rope, "max_position_embeddings": SEQ_LEN}
    before = varied_model(model := tmp_path / "model", attention_dropout=0.3, **changes)
    settings = {"data.seq_len": 256}
    check(tmp_path, model, before, layout(LAYERS), settings)
    spec = Run.create(tmp_path / "2", model, random_rows(), SETTINGS | settings).spec
    sharded = layout(LAYERS, dp=2, zero=2)
    with_samples, without = on_ranks(sharded, _losses_with_and_without_samples, spec)[0]
    assert with_samples == without


def _peaks(grid, spec):
    trainer = Trainer(spec, grid)
    trainer.restore(None)
    in_step = trainer.step(ControlFlags())[0]["peak_memory_gib"] * 2**30
    trainer.memory.take_peak()
    evaluate(trainer)
    return in_step, trainer.memory.take_peak()


@pytest.mark.parametrize("recompute", ["none", "full"])
def test_many_prompts_take_less_memory_than_a_step(tmp_path, models, recompute):
    settings = {"data.seq_len": 64, "cluster.gpu_memory_gib": 1, "log.sample_tokens": 1}
    settings |= {"log.samples": ("x" * 62,) * 24, "train.global_batch": 1, "lora.rank": 1}
    spec = Run.create(tmp_path, models("llama")[0], random_rows([64]), SETTINGS | settings).spec
    small = layout(LAYERS, micro_batch=1, recompute=recompute)
    in_step, in_sampling = on_ranks(small, _peaks, spec, shared=True)[0]
    assert in_sampling < in_step
