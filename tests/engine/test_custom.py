"""These tests train with a custom model, loss and tokenizer, and with remote code."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_model
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from examples import own_model
from orchestrator.commands.setup.workload import workload
from orchestrator.config.schema import ModelConfig
from orchestrator.data.tokenizer import ByteTokenizer
from orchestrator.model.export import write_model
from orchestrator.model.loading import find_model
from orchestrator.protocol.errors import TrainingError
from strategies import UserError
from tests.support.reference import assert_matches, assert_same_curve, assert_same_weights
from tests.support.runs import Run, layout, random_rows, save_model
from tests.support.steps import plain_loop

CUSTOM_LOSS = {"train.loss": "examples.own_model:loss"}
ROWS = [{"input_ids": [*row["input_ids"][:-1], ord(" ")]} for row in random_rows()]


def partly_frozen():
    model = own_model.make()
    model.blocks[1].out.requires_grad_(False)
    return model


def custom_loss_reference(model, logits_of):
    def metrics():
        rows = (torch.tensor([row["input_ids"]]) for row in ROWS)
        parts = [own_model.loss(logits_of(ids)[:, :-1], ids[:, 1:]) for ids in rows]
        return {"loss": sum(total for total, _ in parts) / sum(count for _, count in parts)}

    return plain_loop(model, metrics)


def exported(run, for_chat=False):
    (folder := run.folder / "model").mkdir()
    write_model(
        run.model,
        run.spec.initial_weights,
        run.spec.checkpoint_dir.latest(),
        "fp32",
        folder,
        for_chat=for_chat,
    )
    return folder


def test_a_custom_model_with_a_custom_loss(tmp_path):
    keys = {"model.path": None, "model.factory": "tests.engine.test_custom.partly_frozen"}
    run = Run.create(tmp_path, "", ROWS, keys | CUSTOM_LOSS)
    torch.manual_seed(0)
    curve, weights = custom_loss_reference(model := partly_frozen(), model)
    metrics = run.train(layout(3, dp=3, zero=3, offload="cpu"), until=1)
    metrics += run.train(layout(3, pp=2, recompute="full"), until=2) + run.train(
        layout(3, dp=2, zero=1)
    )
    assert_same_curve(metrics, curve)
    load_model(loaded := own_model.make(), exported(run) / "model.safetensors")
    assert_same_weights(loaded.state_dict(), weights)
    reason = workload(run.spec, run.model).unsupported_reason
    assert reason("packing") and reason("tp") and not reason("batching")


def test_a_custom_loss_under_tp_and_pp(tmp_path, llama):
    run = Run.create(tmp_path, llama, ROWS, CUSTOM_LOSS)
    model = AutoModelForCausalLM.from_pretrained(llama)
    expected = custom_loss_reference(model, lambda ids: model(ids).logits)
    assert_matches(run, layout(tp=2, pp=2), expected)
    assert "train.loss" in workload(run.spec, run.model).unsupported_reason("cp")


def test_beside_a_balancing_loss_a_custom_loss_must_count_the_targets(tmp_path):
    model = save_model(tmp_path / "m", "mixtral", num_hidden_layers=1)
    with pytest.raises(TrainingError, match="must return the number of target tokens"):
        Run.create(tmp_path, model, ROWS, CUSTOM_LOSS).train(layout(1))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"train.loss": "nowhere:loss"}, "Cannot import train.loss=nowhere:loss"),
        ({"train.loss": "torch:is_same_size", "train.steps": 1}, "train.loss"),
        ({"model.path": None, "model.factory": "builtins:dict"}, "gave a dict"),
        ({"model.path": None, "model.factory": "torch.nn:Linear"}, "must take no argument"),
        ({"model.revision": "v2"}, "is a folder, which has no revisions"),
    ],
)
def test_mistakes(tmp_path, llama, keys, message):
    with pytest.raises(UserError, match=message):
        Run.create(tmp_path, llama, ROWS, keys).train(layout())


CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

class OddConfig(LlamaConfig):
    model_type = "odd"

class OddForCausalLM(LlamaForCausalLM):
    config_class = OddConfig
"""


def test_remote_code_runs_only_when_it_is_trusted(tmp_path, llama, reference):
    folder = shutil.copytree(llama, tmp_path / "odd")
    (folder / "odd.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()\n{CODE}")
    classes = {"AutoConfig": "odd.OddConfig", "AutoModelForCausalLM": "odd.OddForCausalLM"}
    fields = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(fields | {"model_type": "odd", "auto_map": classes})
    )
    with pytest.raises(UserError, match=r"set model\.trust_remote_code=true"):
        find_model(ModelConfig(path=str(folder)))
    assert not (tmp_path / "ran").exists()

    run = Run.create(tmp_path, folder, random_rows(), {"model.trust_remote_code": True})
    assert run.model.parity.unsupported_reason("pp") is None
    assert_same_curve(run.train(layout(pp=2)), reference[0])
    model = AutoModelForCausalLM.from_pretrained(exported(run), trust_remote_code=True)
    assert type(model).__name__ == "OddForCausalLM"
    assert_same_weights(model.state_dict(), reference[1])


def test_a_model_tuned_on_chat_stops_at_the_end_of_its_turn(tmp_path):
    library = ByteTokenizer().hf_tokenizer
    library.add_tokens(["<end>"], special_tokens=True)
    library.chat_template = "{% for m in messages %}{{ m.content }}<end>{% endfor %}"
    library.save_pretrained(tmp_path / "words")
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 64, "vocab_size": 9}
    keys = {"model.path": None, "model.tokenizer": str(tmp_path / "words"), "train.steps": 30}
    keys |= {"model.architecture": {"model_type": "llama", "num_hidden_layers": 1} | sizes}
    settings = keys | {"optim.lr": 2e-2, "train.global_batch": 1}
    run = Run.create(tmp_path, "", [{"question": "hi", "answer": "yo"}], settings)
    run.train(layout(1))
    folder = exported(run, for_chat=True)
    assert GenerationConfig.from_pretrained(folder).eos_token_id == [257, 259]
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": "hi"}], return_tensors="pt")
    reply = AutoModelForCausalLM.from_pretrained(folder).generate(**prompt, max_new_tokens=9)
    assert tokenizer.decode(reply[0]) == "hi<end>yo<end>"
