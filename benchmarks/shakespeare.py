"""Pre-trains with nanoGPT's CPU settings: `python -m benchmarks.shakespeare input.txt`.

The file is Tiny Shakespeare, from karpathy/char-rnn. The settings and the loss to beat are those of
nanoGPT's README.
"""

import argparse
import json
import tempfile
from pathlib import Path

from benchmarks.harness import print_table
from orchestrator import load_config, train

NANOGPT_LOSS = 1.88
SETTINGS = [
    # This is a Llama with nanoGPT's sizes.
    *("model=tiny", "model.architecture.initializer_range=0.02"),
    *("data.seq_len=64", "data.eval_fraction=0.1", "train.global_batch=12", "train.steps=2000"),
    *("optim.lr=1e-3", "optim.min_lr=1e-4", "optim.warmup_steps=100", "optim.betas=[0.9,0.99]"),
    *("train.eval_every_steps=500", "strategy=ddp", "cluster.nodes=1", "cluster.gpus_per_node=2"),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text")
    with tempfile.TemporaryDirectory() as folder:
        train(
            load_config([*SETTINGS, f"data.path={parser.parse_args().text}", f"run.dir={folder}"])
        )
        loss = json.loads(Path(folder, "metrics.jsonl").read_text().splitlines()[-1])["eval_loss"]
    print_table(
        "Tiny Shakespeare, in nats a character",
        ["Held-out loss", "nanoGPT's"],
        [[f"{loss:.3f}", f"{NANOGPT_LOSS}"]],
    )


if __name__ == "__main__":
    main()
