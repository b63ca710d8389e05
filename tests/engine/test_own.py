"""A user's own model, loss, tokenizer and code."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_model
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from examples import own_model
from orchestrator.config.schema import ModelConfig
from orchestrator.control.workload import workload
from orchestrator.data.tokenizer import ByteTokenizer
from orchestrator.engine.model import find_model
from orchestrator.engine.results import write_model
from strategies import UserError
from tests.support.reference import assert_matches, assert_same_curve, assert_same_weights
from tests.support.runs import Run, layout, random_rows

OWN_LOSS = {"train.loss": "examples.own_model:loss"}
ROWS = [{"input_ids": [*row["input_ids"][:-1], ord(" ")]} for row in random_rows()]


def partly_frozen():
    model = own_model.make()
    model.blocks[1].out.requires_grad_(False)
    return model


def plain_loop(model, logits_of):
    groups = [
        {
            "params": [p for p in model.parameters() if (p.ndim > 1) == decays],
            "weight_decay": decays / 10,
        }
        for decays in (True, False)
    ]
    optimizer, history = torch.optim.AdamW(groups, 1e-3, (0.9, 0.95), 1e-6), []
    for _ in range(3):
        rows = (torch.tensor([row["input_ids"]]) for row in ROWS)
        parts = [own_model.loss(logits_of(ids)[:, :-1], ids[:, 1:]) for ids in rows]
        loss = torch.div(*map(sum, zip(*parts, strict=True)))
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        history.append({"loss": loss.item(), "grad_norm": norm.item()})
        optimizer.step()
        optimizer.zero_grad()
    return history, model.state_dict()


def exported(run, for_chat=False):
    (folder := run.folder / "model").mkdir()
    write_model(run.model, run.job.start, run.job.shelf.newest(), "fp32", folder, for_chat=for_chat)
    return folder


def test_a_model_and_a_loss_of_ones_own(tmp_path):
    keys = {"model.path": None, "model.factory": "tests.engine.test_own.partly_frozen"}
    run = Run.create(tmp_path, "", ROWS, keys | OWN_LOSS)
    torch.manual_seed(0)
    history, weights = plain_loop(model := partly_frozen(), model)
    metrics = run.train(layout(3, dp=3, zero=3, offload="cpu"), until=1)
    metrics += run.train(layout(3, pp=2, recompute="full"), until=2) + run.train(
        layout(3, dp=2, zero=1)
    )
    assert_same_curve(metrics, history)
    load_model(loaded := own_model.make(), exported(run) / "model.safetensors")
    assert_same_weights(loaded.state_dict(), weights)
    refusal = workload(run.job, run.model).refusal
    assert refusal("packing") and refusal("tp") and not refusal("batching")


def test_a_loss_of_ones_own_under_tp_and_pp(tmp_path, llama):
    run, model = (
        Run.create(tmp_path, llama, ROWS, OWN_LOSS),
        AutoModelForCausalLM.from_pretrained(llama),
    )
    assert_matches(run, layout(tp=2, pp=2), plain_loop(model, lambda ids: model(ids).logits))
    assert "train.loss" in workload(run.job, run.model).refusal("cp")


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


def test_a_models_own_code_runs_only_when_it_is_trusted(tmp_path, llama, reference):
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
    assert run.model.support.refusal("pp") is None
    assert_same_curve(run.train(layout(pp=2)), reference[0])
    model = AutoModelForCausalLM.from_pretrained(exported(run), trust_remote_code=True)
    assert type(model).__name__ == "OddForCausalLM"
    assert_same_weights(model.state_dict(), reference[1])


def test_a_model_tuned_on_chat_stops_at_the_end_of_its_turn(tmp_path):
    library = ByteTokenizer().library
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
