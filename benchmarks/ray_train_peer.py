"""Ray Train with DDP: `python -m benchmarks.ray_train_peer FOLDER MODEL WORKERS SEQ_LEN EVERY`.

It saves every so many steps, or with 0 never.
It appends a line to `metrics.jsonl` in the folder for each step that it finishes.
"""

import json
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import ray.train
from ray.train.torch import TorchConfig, TorchTrainer

ROWS = 16
SMALL = {
    "vocab_size": 259,
    "hidden_size": 128,
    "intermediate_size": 344,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "tie_word_embeddings": True,
}
"""As `model=tiny` is."""


def train(folder: Path, config: str, workers: int, seq_len: int, every: int) -> None:
    import torch
    from transformers import AutoModelForCausalLM, LlamaConfig

    rank = ray.train.get_context().get_world_rank()
    model = AutoModelForCausalLM.from_config(LlamaConfig.from_pretrained(config))
    optimizer, step = torch.optim.AdamW(model.parameters(), fused=True), 0
    if checkpoint := ray.train.get_checkpoint():
        with checkpoint.as_directory() as saved:
            weights, moments, step = torch.load(Path(saved, "state.pt"))
        model.load_state_dict(weights)
        optimizer.load_state_dict(moments)
    replicas = torch.nn.parallel.DistributedDataParallel(model)
    (folder / f"pid-{rank}").write_text(str(os.getpid()))
    while True:
        ids = torch.randint(SMALL["vocab_size"], (ROWS // workers, seq_len))
        replicas(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        step += 1
        if rank == 0:
            with (folder / "metrics.jsonl").open("a") as file:
                print(json.dumps({"step": step, "time": time.time()}), file=file)
        if every and step % every == 0:
            with tempfile.TemporaryDirectory() as draft:
                state: Any = None
                if rank == 0:
                    torch.save(
                        (model.state_dict(), optimizer.state_dict(), step), f"{draft}/state.pt"
                    )
                    state = ray.train.Checkpoint.from_directory(draft)
                ray.train.report({"step": step}, checkpoint=state)


def main(folder: Path, config: str, workers: int, *numbers: int) -> None:
    ray.init()
    TorchTrainer(
        lambda: train(folder, config, workers, *numbers),
        torch_config=TorchConfig(backend="gloo"),
        scaling_config=ray.train.ScalingConfig(num_workers=workers),
        run_config=ray.train.RunConfig(
            storage_path=str(folder), failure_config=ray.train.FailureConfig(max_failures=-1)
        ),
    ).fit()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], *map(int, sys.argv[3:]))
