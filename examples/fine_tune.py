"""Tunes a pretrained model on a text file, split over two pipeline stages, and lets it write.

python examples/fine_tune.py notes.txt [more overrides]
"""

import sys

from transformers import pipeline

from orchestrator import load_config, train

SETTINGS = [
    "model.path=HuggingFaceTB/SmolLM2-135M-Instruct",
    "+strategy=dp_pp",
    "strategy.zero=1",
    "data.seq_len=128",
    "train.global_batch=4",
    "train.steps=10",
]


def main(text_file: str, *overrides: str) -> None:
    result = train(load_config([*SETTINGS, f"data.path={text_file}", *overrides]))
    if result.status == "done":
        write = pipeline("text-generation", result.run_dir / "model")
        print(write("Once upon a time", max_new_tokens=40)[0]["generated_text"])


if __name__ == "__main__":
    main(*sys.argv[1:])
