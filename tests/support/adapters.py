"""This module builds and loads adapters with `peft` alone, as a reference for ours."""

import peft
import torch
from transformers import AutoModelForCausalLM

from orchestrator.data.tokenizer import ByteTokenizer
from orchestrator.model.export import write_adapter
from tests.support.model_folders import save_tokenizer
from tests.support.runs import FAMILIES, VOCABULARY, random_rows, save_model

NEW_TOKENS = ["<new>", "<other>"]
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
SIZES = {
    "gpt_oss": FAMILIES["mixtral"] | {"head_dim": 8, "intermediate_size": 16},
    "qwen3_moe": {"mlp_only_layers": []},
}


def save_base(folder, family="llama", **changes):
    save_model(folder, family, num_hidden_layers=2, **SIZES.get(family, {}) | changes)
    return save_tokenizer(folder)


def rows_with_new_tokens():
    rows = random_rows()
    for number, row in enumerate(rows):
        row["input_ids"][number % 2] = VOCABULARY + number // 2 % 2
    rows[1]["input_ids"][5] = ByteTokenizer.BOS
    return rows


def base_model(folder, added=0):
    """Loads the model, with `added` more tokens, whose rows are the mean of the others."""
    model = AutoModelForCausalLM.from_pretrained(folder)
    if added:
        model.resize_token_embeddings(VOCABULARY + added, mean_resizing=False)
        for module in (model.get_input_embeddings(), model.get_output_embeddings()):
            for weight in module.parameters():
                weight.data[VOCABULARY:] = weight.data[:VOCABULARY].mean(0)
    return model


def peft_model(folder, added=0, **fields):
    fields = {"r": 3, "lora_alpha": 24, "task_type": "CAUSAL_LM"} | fields
    return peft.get_peft_model(base_model(folder, added), peft.LoraConfig(**fields))


def export_adapter(run):
    (folder := run.folder / "adapter").mkdir()
    spec = run.spec
    checkpoint = spec.checkpoint_dir.latest()
    write_adapter(run.model, spec.initial_weights, checkpoint, spec.config, folder, for_chat=False)
    return folder


@torch.no_grad()
def logits_of(model, rows):
    return model.eval()(input_ids=torch.tensor([rows[1]["input_ids"]])).logits


def assert_exports_match(run, trained, rows):
    """Compares the merged model and the adapter with the model that `peft` has trained."""
    adapter, expected = export_adapter(run), logits_of(trained, rows)
    loaded = peft.AutoPeftModelForCausalLM.from_pretrained(adapter)
    torch.testing.assert_close(logits_of(loaded, rows), expected, atol=2e-4, rtol=0)
    ours, theirs = run.weights(), trained.merge_and_unload().state_dict()
    torch.testing.assert_close(ours, theirs, atol=2e-4, rtol=0)
    torch.testing.assert_close(ours, loaded.merge_and_unload().state_dict(), atol=1e-5, rtol=0)
    return adapter
