"""These tests continue adapters that `peft` has saved, and refuse those that cannot be trained."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from orchestrator import evaluate, load_config
from orchestrator.model.notes import model_notes
from strategies import UserError
from tests.support.model_folders import edit_fields, save_tokenizer
from tests.support.reference import assert_same_curve, single_process
from tests.support.runs import VOCABULARY, Run, layout, random_rows, save_rows

peft = pytest.importorskip("peft")
from tests.support import adapters  # noqa: E402
from tests.support.adapters import NEW_TOKENS, save_base  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
QUERY = "base_model.model.model.layers.0.self_attn.q_proj"


def save_with_peft(folder, base, added=0, **fields):
    """Saves an adapter in which nothing has its initial value any more."""
    torch.manual_seed(2)
    model = adapters.peft_model(base, added, **{"target_modules": ["q_proj", "v_proj"]} | fields)
    for parameter in (p for p in model.parameters() if p.requires_grad):
        parameter.data += 0.02 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    save_with_peft(folder / "adapter", save_base(folder / "base"), lora_dropout=0.05)
    return folder


def test_it_follows_every_field_and_resumes_without_the_original(tmp_path):
    base = save_base(tmp_path / "base", tie_word_embeddings=False)
    fields = {
        "use_rslora": True,
        "rank_pattern": {"v_proj": 5},
        "alpha_pattern": {"layers.1.self_attn.q_proj": 2},
        "target_modules": ["q_proj", "v_proj", "down_proj"],
        "exclude_modules": ["layers.0.mlp.down_proj"],
        "modules_to_save": ["norm"],
        "trainable_token_indices": {
            "embed_tokens": [VOCABULARY + 1, 7, VOCABULARY],
            "lm_head": [VOCABULARY, VOCABULARY + 1],
        },
    }
    model = save_with_peft(adapter := tmp_path / "theirs", base, 2, **fields)
    rows, keys = adapters.rows_with_new_tokens(), {"lora.load": str(adapter)}
    with pytest.raises(UserError, match=r"trains token 260, .* Set model\.tokenizer="):
        Run.create(tmp_path / "run", base, rows, keys)
    keys |= {"model.new_tokens": NEW_TOKENS}
    run = Run.create(tmp_path / "run", base, rows, keys, begin=True)
    assert run.spec.initial_weights.adapter in run.spec.folders
    metrics = run.train(layout(2, dp=2, tp=2, zero=3, micro_batch=6), until=1)

    shutil.rmtree(run.spec.initial_weights.adapter)
    Run.create(tmp_path / "run", base, rows, keys)  # This makes the run's copy again.
    shutil.rmtree(adapter)
    run = Run.create(tmp_path / "run", base, rows, keys)
    metrics += run.train(layout(2, pp=2, micro_batch=6))
    assert_same_curve(metrics, single_process(model, rows)[0])
    adapters.assert_exports_match(run, model, rows)


def test_it_takes_adapters_that_were_saved_for_each_expert_separately(tmp_path, saved):
    base, rows = save_base(tmp_path / "base", "mixtral"), random_rows()
    adapter, tensors = shutil.copytree(saved / "adapter", tmp_path / "theirs"), {}
    edit_fields(adapter, CONFIG, target_modules=["w1", "w2", "w3"], lora_dropout=0)
    merged = load_file(base / "model.safetensors")
    for name in [name for name in merged if ".experts." in name]:
        outputs, inputs = merged[name].shape
        lora_a, lora_b = 0.05 * torch.randn(3, inputs), 0.05 * torch.randn(outputs, 3)
        module = "base_model.model." + name.removesuffix(".weight")
        tensors |= {f"{module}.lora_A.weight": lora_a, f"{module}.lora_B.weight": lora_b}
        merged[name] = merged[name] + 8 * lora_b @ lora_a
    save_file(tensors, adapter / WEIGHTS)
    save_file(merged, shutil.copytree(base, tmp_path / "merged") / "model.safetensors")
    run = Run.create(tmp_path, base, rows, {"lora.load": str(adapter), "train.steps": 1})
    assert len(run.spec.initial_weights.lora.experts) == 4
    expected = single_process(tmp_path / "merged", rows, steps=1)[0]
    assert_same_curve(run.train(layout(2, micro_batch=11)), expected, keys=["loss", "aux_loss"])


def test_it_continues_a_tied_embedding_and_head_that_peft_has_trained_apart(tmp_path, saved):
    base, rows = saved / "base", random_rows()
    model = save_with_peft(tmp_path / "theirs", base, modules_to_save=["embed_tokens", "lm_head"])
    keys = {"lora.load": str(tmp_path / "theirs"), "train.steps": 1}
    with pytest.raises(UserError, match=r"Set model\.config\.tie_word_embeddings=false"):
        Run.create(tmp_path / "run", base, rows, keys)
    keys |= {"model.config": {"tie_word_embeddings": False}}
    run = Run.create(tmp_path / "run", base, rows, keys)
    assert_same_curve(run.train(layout(2, micro_batch=11)), single_process(model, rows, 1)[0])
    adapters.assert_exports_match(run, model, rows)


def test_keys_may_agree_or_add_to_it_and_the_run_names_another_base(tmp_path, saved):
    keys = {"lora.load": str(saved / "adapter"), "lora.rank": 3, "lora.targets": r".*[qv]_proj"}
    keys |= {"lora.train_also": "norm", "model.new_tokens": NEW_TOKENS}
    run = Run.create(tmp_path, shutil.copytree(saved / "base", tmp_path / "m"), random_rows(), keys)
    lora = run.spec.initial_weights.lora
    assert (lora.alpha, lora.modules, len(lora.tokens)) == (24, ("model.norm",), 2)
    notes = model_notes(run.spec.config, run.model, run.spec.initial_weights, for_chat=False)
    made_for, dropout = (note for note in notes if note.startswith("The adapter"))
    assert f"made for {saved / 'base'}" in made_for and "lora.dropout=0.05" in dropout


def _with_tensors(changes):
    def edit(folder):
        tensors = load_file(folder / WEIGHTS) | changes
        save_file({n: t.clone() for n, t in tensors.items() if t is not None}, folder / WEIGHTS)

    return edit


def _with_fields(**fields):
    return lambda folder: edit_fields(folder, CONFIG, **fields)


REFUSALS = [
    ({"lora.rank": 4}, "lora.rank is 4, but the adapter of lora.load has 3"),
    ({"lora.alpha": 6}, "lora.alpha is 6, but"),
    ({"lora.targets": ["q_proj"]}, "differ at model.layers.0.self_attn.v_proj"),
    ({"lora.train_also": ["v_proj"]}, "which has an adapter in lora.load"),
    (_with_fields(use_dora=True), "use_dora=true, which is not supported. Merge it"),
    (_with_fields(bias="all"), 'bias="all"'),
    (_with_fields(lora_bias=True), "lora_bias=true"),
    (_with_fields(init_lora_weights="pissa"), 'init_lora_weights="pissa"'),
    (_with_fields(a_later_feature={"on": 1}), "a_later_feature="),
    (_with_fields(peft_type="IA3"), "Choose a LoRA adapter"),
    (_with_fields(r=2**40), "is not valid"),
    (_with_fields(target_modules=["q_proj", "embed_tokens"]), "has LoRA on model.embed_tokens"),
    (_with_fields(target_modules=["c_attn"]), "does not fit the model: .*c_attn.* It was made for"),
    (_with_fields(r=4), "does not fit the model: .*size mismatch"),
    (_with_fields(target_modules=["q_proj"]), "no place for its model.layers.0.self_attn.v_proj"),
    (_with_fields(modules_to_save=["norm"]), "it lacks .*norm.weight"),
    (_with_tensors({f"{QUERY}.lora_B.weight": None}), "q_proj.lora_B.weight is missing"),
    (_with_tensors({"base_model.model.lm_head.weight": torch.ones(259, 32)}), "frozen rows"),
    (lambda folder: save_tokenizer(folder, cls_token="<c>"), "has <c> as token 259"),
    (lambda folder: (folder / WEIGHTS).rename(folder / "adapter_model.bin"), "a pickle"),
    (lambda folder: (folder / WEIGHTS).write_bytes(b"12345"), "Cannot read the weights"),
    (lambda folder: (folder / CONFIG).write_text("{"), "Cannot read .*adapter_config.json"),
    (lambda folder: (folder / CONFIG).unlink(), "has no adapter_config.json"),
]


def test_it_refuses_what_it_would_not_train_as_peft_does(tmp_path, saved):
    for number, (change, message) in enumerate(REFUSALS):
        adapter = shutil.copytree(saved / "adapter", tmp_path / str(number))
        keys = {"lora.load": str(adapter)}
        if callable(change):
            change(adapter)
        else:
            keys |= change
        with pytest.raises(UserError, match=message):
            Run.create(tmp_path / "run", saved / "base", random_rows(), keys)


def test_evaluate_names_the_adapter(tmp_path, saved, monkeypatch, capsys):
    outcome = {"eval_loss": 1.0}, None, layout()
    monkeypatch.setattr("orchestrator.commands.evaluate._on_cluster", lambda *_: outcome)
    keys = {"model.path": saved / "base", "lora.load": saved / "adapter", "cluster.device": "cpu"}
    evaluate(load_config(keys | {"data.path": save_rows(tmp_path / "a.jsonl", random_rows())}))
    assert f"with the adapter {saved / 'adapter'}" in capsys.readouterr().out
