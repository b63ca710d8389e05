"""This script is the part of `benchmarks.exports` that runs under either `transformers`.

`write FOLDER` saves tiny models as that version does. `read OUTPUT FOLDER...` loads models, and
saves their logits and token ids. It imports nothing of ours.
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

TEXT = "The lighthouse keeper counted 1,024 ships.\n  Été à Zürich, 字. " * 2
CHAT = [{"role": "user", "content": TEXT}, {"role": "assistant", "content": "<think>Many."}]
TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}<end>{% endfor %}"
IMAGE_TOKENS = {"boi_token": "<boi>", "eoi_token": "<eoi>", "image_token": "<image>"}
SIZES: dict[str, Any] = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "initializer_range": 0.2}
TEXT_SIZES = SIZES | {"vocab_size": 320, "num_key_value_heads": 2, "head_dim": 16}
TEXT_SIZES |= {"max_position_embeddings": 256, "bos_token_id": 1, "eos_token_id": 2}
LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0}
LLAMA3_ROPE |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 32}
GEMMA: dict[str, Any] = TEXT_SIZES | {"sliding_window": 8, "sliding_window_pattern": 2}
GEMMA |= {"rope_theta": 3e5, "rope_local_base_freq": 500.0, "query_pre_attn_scalar": 16}
GEMMA |= {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
FAMILIES: dict[str, dict[str, Any]] = {
    "llama": TEXT_SIZES | {"rope_theta": 5e5, "rope_scaling": LLAMA3_ROPE},
    "qwen3_moe": TEXT_SIZES | EXPERTS | {"rope_theta": 1e6},
    "gemma3_text": GEMMA,
    "gemma3": {
        "text_config": GEMMA,
        "vision_config": SIZES | {"image_size": 16, "patch_size": 4, "vision_use_head": False},
        **{"mm_tokens_per_image": 4, "boi_token_index": 4, "eoi_token_index": 5},
        "image_token_index": 6,
    },
}
VISION = SIZES | {"image_size": 16, "patch_size": 4}
QWEN_VISION = {"hidden_size": 16, "intermediate_size": 8, "depth": 1, "num_heads": 2}
QWEN_TEXT = TEXT_SIZES | {"hidden_size": 64, "rope_theta": 1e3}
MROPE = {"rope_type": "default", "mrope_section": [4, 2, 2]}
QWEN = {"text_config": QWEN_TEXT | {"rope_scaling": MROPE}, "vision_config": QWEN_VISION}
MULTIMODAL: dict[str, dict[str, Any]] = {
    "mistral3": {"text_config": TEXT_SIZES, "vision_config": VISION | {"head_dim": 8}},
    "qwen2_5_vl": QWEN,
    "qwen3_vl": QWEN,
    "llava": {"text_config": TEXT_SIZES, "vision_config": VISION},
    "internvl": {"text_config": TEXT_SIZES, "vision_config": VISION},
    "idefics3": {"text_config": TEXT_SIZES | {"pad_token_id": 0}, "vision_config": VISION},
}
"""`AutoModelForCausalLM` cannot load these families."""


def auto_class(family: str) -> Any:
    kind = "ImageTextToText" if family in MULTIMODAL else "CausalLM"
    return getattr(transformers, f"AutoModelFor{kind}")


def write(root: Path) -> None:
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    special = ["<pad>", "<bos>", "<eos>", "<end>", *IMAGE_TOKENS.values()]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=300, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator([TEXT], trainer)
    names = {"pad_token": "<pad>", "bos_token": "<bos>", "eos_token": "<eos>"}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=TEMPLATE, extra_special_tokens=IMAGE_TOKENS, **names
    )
    for family, fields in (FAMILIES | MULTIMODAL).items():
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(family, **json.loads(json.dumps(fields)))
        model = auto_class(family).from_config(config)
        for parameter in model.parameters():  # Gemma's image projection starts as zeros.
            parameter.data.add_(0.05 * torch.randn_like(parameter))
        model.save_pretrained(root / family)
        tokenizer.save_pretrained(root / family)
    images = transformers.Gemma3ImageProcessor(size={"height": 16, "width": 16})
    processor = transformers.Gemma3Processor(images, tokenizer, TEMPLATE, image_seq_length=4)
    processor.save_pretrained(root / "gemma3")


@torch.no_grad()
def read(folder: Path) -> dict[str, torch.Tensor]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    text = tokenizer.apply_chat_template(CHAT, tokenize=False) if tokenizer.chat_template else ""
    ids = tokenizer(text + TEXT, return_tensors="pt").input_ids
    inputs = {"input_ids": ids}
    if (folder / "adapter_config.json").exists():
        from peft import AutoPeftModelForCausalLM

        model = AutoPeftModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    else:
        family = transformers.AutoConfig.from_pretrained(folder).model_type
        model, problems = auto_class(family).from_pretrained(
            folder, dtype=torch.float32, output_loading_info=True
        )
        assert not any(problems.values()), (folder, problems)
    if model.config.model_type == "gemma3":
        image = torch.arange(16 * 16 * 3).view(16, 16, 3).to(torch.uint8).numpy()
        processor = transformers.AutoProcessor.from_pretrained(folder)
        inputs = processor(images=[image], text="<boi>" + TEXT, return_tensors="pt")
    return {"ids": ids, "logits": model(**inputs).logits}


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    command, path, *folders = sys.argv[1:]
    if command == "write":
        write(Path(path))
    else:
        found = {f"{f} {name}": tensor for f in folders for name, tensor in read(Path(f)).items()}
        save_file(found, path)
    print(transformers.__version__)
