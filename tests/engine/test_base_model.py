"""The weights that a run trains are those in the model's folder, from its start to its export."""

import json
import os
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from orchestrator import export, load_config
from orchestrator.commands.setup.train_spec import build_spec
from orchestrator.config.values import with_overrides
from orchestrator.data.tokenizer import ByteTokenizer
from orchestrator.model.loading import find_model
from orchestrator.model.notes import model_notes
from orchestrator.model.router_loss import resolve_router_loss
from orchestrator.record.folder import RunFolder
from orchestrator.state import weight_files
from orchestrator.state.shards import TensorShard
from orchestrator.state.weight_files import INDEX, fingerprint, stored_tensors
from strategies import UserError
from strategies.lora import Lora
from strategies.meta_model import meta_model
from tests.support.model_folders import edit_fields, edit_tensors, found, tensors_of
from tests.support.reference import assert_same_curve, single_process
from tests.support.runs import MOE, Run, layout, random_rows, save_model, with_shared_checker

QUERY = "model.layers.0.self_attn.q_proj"
SHARD = "model-00002-of-00002.safetensors"
ONE = torch.ones(1)


@pytest.fixture
def base(tmp_path, llama):
    return shutil.copytree(llama, tmp_path / "base")


def notes_of(path, keys=None, for_chat=False, **changes):
    config, model, initial = found(path, keys)
    resolved = {"train.balancing_loss": resolve_router_loss(config, model.config)}
    config, initial = with_overrides(config, resolved), replace(initial, **changes)
    return " ".join(model_notes(config, model, initial, for_chat=for_chat))


def shard(folder, keeps_single_file=False):
    """Splits the weights into two files with an index."""
    tensors, weight_map = tensors_of(folder), {}
    for number in (1, 2):
        names, file = sorted(tensors)[number - 1 :: 2], f"model-0000{number}-of-00002.safetensors"
        save_file({name: tensors[name] for name in names}, folder / file)
        weight_map |= dict.fromkeys(names, file)
    (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))
    if not keeps_single_file:
        (folder / "model.safetensors").unlink()
    return folder


def with_tensors(changes):
    return lambda folder: edit_tensors(folder, changes)


def as_modelopt_saves_fp8(folder):
    weight = tensors_of(folder)[f"{QUERY}.weight"]
    scale = weight.abs().max() / 448
    fp8 = (weight / scale).to(torch.float8_e4m3fn)
    edit_tensors(folder, {f"{QUERY}.weight": fp8, f"{QUERY}.weight_scale": scale})
    (folder / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (as_modelopt_saves_fp8, "is quantised: .*q_proj.weight is stored as F8_E4M3"),
        (with_tensors({f"{QUERY}.weight": torch.ones(32, 32).char()}), "is stored as I8"),
        (with_tensors({f"{QUERY}.weight_scale": ONE}), r"have \S+weight_scale, .* not use"),
        (with_tensors({f"{QUERY}.bias": torch.ones(32)}), r"have \S+q_proj.bias, .* not use"),
        (with_tensors({"lm_head.bias": torch.ones(259)}), "have lm_head.bias"),
        (with_tensors({"norm.weight": torch.ones(32)}), r"have \S*norm.weight, .* not use"),
        (
            with_tensors({f"{QUERY}.weight": None, f"{QUERY}.qweight": ONE}),
            "lack .* have .*qweight",
        ),
        (lambda f: edit_fields(f, num_hidden_layers=4), r"have model\.layers\.4\..* and 6 more"),
        (lambda f: edit_fields(f, transformers_weights="b.safetensors"), "are in b.safetensors"),
        (lambda f: shard(f, keeps_single_file=True), "two sets of weights"),
        (lambda f: (shard(f) / SHARD).unlink(), f"{SHARD}: No such file"),
        (lambda f: os.truncate(shard(f) / SHARD, 9000), f"Cannot read the weights in .*{SHARD}"),
        (lambda f: (shard(f) / SHARD).write_text("version https://git-lfs.x/v1"), "git lfs pull"),
        (lambda f: (shard(f) / INDEX).write_text("[]"), "lists no tensors"),
        (lambda f: (shard(f) / INDEX).unlink(), "has model-00001.* but neither"),
        (lambda f: (f / "model.safetensors").rename(f / "model.safetensors.part"), "but neither"),
        (lambda f: (f / "adapter_config.json").write_text("{}"), "holds a peft adapter"),
        (lambda f: (f / "config.json").rename(f / "adapter_config.json"), "and lora.load="),
        (lambda f: (f / "generation_config.json").write_text("{"), "generation_config.json"),
    ],
)
def test_files_that_hold_another_model_than_the_config_are_refused(base, change, message):
    change(base)
    with pytest.raises(UserError, match=message):
        found(base)


@pytest.mark.parametrize(
    ("missing", "message"), [(["w1", "w3"], r"have \(3, 88, 32\)"), (["w3"], "uneven parts")]
)
def test_a_missing_expert_is_refused(tmp_path, missing, message):
    save_model(tmp_path, "mixtral", num_hidden_layers=1)
    expert = "model.layers.0.block_sparse_moe.experts.1"
    edit_tensors(tmp_path, {f"{expert}.{name}.weight": None for name in missing})
    with pytest.raises(UserError, match=message):
        found(tmp_path)


def test_harmless_tensors_and_files_are_accepted_and_the_weights_are_named(base):
    shutil.copy(base / "model.safetensors", base / "consolidated.safetensors")
    (base / INDEX).write_text(json.dumps({"weight_map": {"stale": SHARD}}))
    (base / "._preprocessor_config.json").write_bytes(b"\0\5\26\7\377")
    edit_fields(base, num_nextn_predict_layers=1)
    extra = "model.layers.5.eh_proj.weight", "v_head.summary.weight", "a.rotary_emb.inv_freq"
    edit_tensors(base, {name: torch.ones(2) for name in extra})
    assert notes_of(base).endswith(f"neither trained nor exported: {extra[0]}, {extra[1]}.")


def test_the_heads_of_other_tasks_and_the_scales_of_a_kv_cache_are_left_out(base):
    extra = "medusa_head.0.weight", "model.layers.0.self_attn.k_scale", "score.weight"
    edit_tensors(base, {name: torch.ones(2) for name in (*extra, "a.original_inv_freq")})
    assert found(base)[1].left_out == extra


def test_a_run_that_has_begun_keeps_the_weights_that_a_new_run_refuses(base):
    config = found(base)[0]
    as_modelopt_saves_fp8(base)
    assert find_model(config.model, {"id": "a"}).left_out == (f"{QUERY}.weight_scale",)


def test_the_fingerprint_of_a_large_model_samples_every_tensor(base, monkeypatch):
    for name, value in {"WHOLE_MODEL_BYTES": 0, "SAMPLES": 100, "SAMPLE_BYTES": 16}.items():
        monkeypatch.setattr(weight_files, name, value)
    sizes, pread = [], os.pread
    monkeypatch.setattr(os, "pread", lambda file, n, at: sizes.append(n) or pread(file, n, at))
    seen = [fingerprint(stored_tensors(base))]
    assert 0 < sum(sizes) <= 100 * 16
    for name, tensor in tensors_of(base).items():
        tensor.view(-1)[-1] += 1
        edit_tensors(base, {name: tensor})
        seen.append(fingerprint(stored_tensors(base)))
    assert len(set(seen)) == len(seen) == 48
    assert fingerprint(stored_tensors(shard(base))) == seen[-1]


def nudge(folder):
    weight = tensors_of(folder)[f"{QUERY}.weight"]
    weight[17, 5] += 1e-3
    edit_tensors(folder, {f"{QUERY}.weight": weight})


def resumed(run):
    config, folder = load_config([f"run.dir={run.folder}"]), RunFolder(run.folder)
    model = with_shared_checker(find_model(config.model, folder.saved_metadata))
    return Run(build_spec(config, model, folder), model, run.folder)


def test_a_lora_run_goes_on_only_with_the_base_model_that_it_began_with(tmp_path, base, llama):
    pytest.importorskip("peft")
    run = Run.create(tmp_path / "run", base, random_rows(), {"lora.rank": 2}, begin=True)
    run.train(layout(micro_batch=11), until=1)
    to_export = load_config([f"run.dir={run.folder}"])
    for change, message in [
        (nudge, "The weights in .*base have changed since the run began"),
        (lambda f: (f / "model.safetensors").unlink(), "have gone since the run began"),
        (lambda f: edit_fields(f, rms_norm_eps=0.1), "rms_norm_eps was 1e-06, and is now 0.1"),
    ]:
        change(base)
        for command in (lambda: resumed(run), lambda: export(to_export)):
            with pytest.raises(UserError, match=message):
                command()
        shutil.copytree(llama, base, dirs_exist_ok=True, copy_function=shutil.copy)

    ByteTokenizer().hf_tokenizer.save_pretrained(base)
    with pytest.raises(UserError, match="tokenizer or its chat template has changed"):
        export(to_export)
    shutil.rmtree(base)
    shutil.copytree(llama, base, copy_function=shutil.copy)
    edit_fields(base, transformers_version="4.0.0", eos_token_id=7)
    again = resumed(run)
    assert again.train(layout(micro_batch=11), until=2)[0]["step"] == 2

    # A worker notices when it loads the base again, and also in the middle of loading it.
    source = again.spec.initial_weights.open()
    norm = TensorShard.whole("model.model.norm.weight", torch.empty(32))
    source.load_into(norm)
    os.utime(base / "model.safetensors", (1, 1))
    source.load_into(norm)
    nudge(base)
    for read in (lambda: source.load_into(norm), lambda: again.train(layout())):
        with pytest.raises(UserError, match="have changed since the run began"):
            read()


def test_full_training_needs_the_base_weights_only_until_its_first_checkpoint(tmp_path, base):
    run = Run.create(tmp_path / "run", base, random_rows(), begin=True)
    nudge(base)
    with pytest.raises(UserError, match="have changed since the run began"):
        resumed(run)
    unchecked = replace(run.spec.initial_weights, fingerprint=None)
    replace(run, spec=replace(run.spec, initial_weights=unchecked)).train(layout(), until=1)
    (base / "model.safetensors").unlink()
    assert resumed(run).train(layout(), until=2)[0]["step"] == 2


@pytest.fixture(scope="module")
def gpt_oss(tmp_path_factory):
    fields = MOE | {"router_aux_loss_coef": 0.9, "output_router_logits": False, "head_dim": 8}
    folder = tmp_path_factory.mktemp("gpt_oss")
    return save_model(folder, "gpt_oss", num_hidden_layers=2, num_local_experts=4, **fields)


def test_the_balancing_loss_follows_the_config_the_key_and_a_released_run(tmp_path, gpt_oss):
    def expected(coefficient):
        model = AutoModelForCausalLM.from_pretrained(gpt_oss, output_router_logits=True)
        model.router_aux_loss_coef = coefficient
        return single_process(model, rows, steps=1)[0]

    rows, keys = random_rows([9, 5]), {"train.global_batch": 2, "train.steps": 1}
    assert expected(0.9)[0]["grad_norm"] > expected(0)[0]["grad_norm"] + 0.01
    for setting, coefficient in {"auto": 0, 0.3: 0.3}.items():
        settings = keys | {"train.balancing_loss": setting}
        run = Run.create(tmp_path / str(setting), gpt_oss, rows, settings)
        assert_same_curve(run.train(layout(2)), expected(coefficient))
    # A release saved no such key, and always added the loss.
    run = Run.create(tmp_path / "released", gpt_oss, rows, keys, begin=True)
    assert resumed(run).spec.config.train.balancing_loss is False
    lines = (run.folder / "config.yaml").read_text().splitlines()
    kept = [line for line in lines if not line.startswith(("#", "  balancing_loss:"))]
    (run.folder / "config.yaml").write_text("\n".join(kept))
    assert_same_curve(resumed(run).train(layout(2)), expected(0.9))


def test_a_run_says_which_balancing_loss_applies(gpt_oss, llama):
    assert "is off. train.balancing_loss=true adds it" in notes_of(gpt_oss)
    assert "added with a coefficient of 0.9" in notes_of(gpt_oss, {"train.balancing_loss": True})
    built_in = {"model.architecture": load_config(["model=tiny_moe"]).model.architecture}
    assert "added with a coefficient of 0.01" in notes_of(None, built_in)
    assert notes_of(llama) == ""
    with pytest.raises(UserError, match="has no load-balancing loss"):
        notes_of(llama, {"train.balancing_loss": 0.1})


@pytest.mark.parametrize("row", ["trained", "zero", "mean", "like another"])
def test_lora_warns_of_an_end_of_turn_token_that_was_never_trained(tmp_path, row):
    save_model(tmp_path, num_hidden_layers=1, vocab_size=264, tie_word_embeddings=False)
    tokenizer = ByteTokenizer().hf_tokenizer
    tokenizer.add_tokens(["<end>"], special_tokens=True)
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}<end>{% endfor %}"
    tokenizer.save_pretrained(tmp_path)
    head = tensors_of(tmp_path)["lm_head.weight"] + 0.1
    rows = {"trained": head[259], "zero": 0, "mean": head.mean(0), "like another": head[263] + 1e-3}
    head[259] = rows[row]
    edit_tensors(tmp_path, {"lm_head.weight": head})
    notes = notes_of(tmp_path, for_chat=True, lora=Lora(2, 4.0, 0.0, (QUERY,)))
    assert ("never trained on <end>" in notes and 'tokens=["<end>"]' in notes) == (row != "trained")
    with_row = Lora(2, 4.0, 0.0, (QUERY,), tokens={"lm_head": (259,)})
    assert notes_of(tmp_path, for_chat=True, lora=with_row) == ""
    assert notes_of(tmp_path, for_chat=True) == ""


def test_an_architecture_takes_the_fields_that_its_code_reads_and_no_others():
    def config_of(**fields):
        sizes = {"model_type": "qwen3_moe", "num_hidden_layers": 1, "num_experts": 8}
        return found(None, {"model.architecture": sizes | fields})[1].config

    assert meta_model(config_of(head_dim=24)).get_submodule(QUERY).out_features == 32 * 24
    with pytest.raises(UserError, match="has no field head_dims"):
        config_of(head_dims=24)
    with pytest.raises(UserError, match="both rope_theta and rope_parameters"):
        config_of(rope_theta=5.0, rope_parameters={"rope_type": "default", "rope_theta": 9.0})
