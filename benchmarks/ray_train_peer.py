"""Runs Ray Train: `python -m benchmarks.ray_train_peer FOLDER MODEL WORKERS SEQ_LEN EVERY`.

It trains with DDP. WORKERS is a number, or MIN-MAX for an elastic run. It saves every EVERY steps,
or never if that is 0. It appends a line to `metrics.jsonl` in FOLDER for each finished step.
"""

import json
import math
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
"""These are the sizes of `model=tiny`."""


def command(folder: Path, model: Path, workers: int | str, seq_len: int, every: int) -> list[str]:
    words = folder, model, workers, seq_len, every
    return [sys.executable, "-m", "benchmarks.ray_train_peer", *map(str, words)]


def train(folder: Path, config: str, seq_len: int, every: int) -> None:
    import torch
    from transformers import AutoModelForCausalLM, LlamaConfig

    context = ray.train.get_context()
    rank, rows = context.get_world_rank(), math.ceil(ROWS / context.get_world_size())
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
        started = time.time()
        ids = torch.randint(SMALL["vocab_size"], (rows, seq_len))
        replicas(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        step, ended, saves = step + 1, time.time(), every and (step + 1) % every == 0
        if saves:
            with tempfile.TemporaryDirectory() as staging_dir:
                state: Any = None
                if rank == 0:
                    torch.save(
                        (model.state_dict(), optimizer.state_dict(), step),
                        f"{staging_dir}/state.pt",
                    )
                    state = ray.train.Checkpoint.from_directory(staging_dir)
                ray.train.report({"step": step}, checkpoint=state)
        if rank == 0:
            line = {"step": step, "time": ended, "step_seconds": ended - started}
            line["save_seconds"] = time.time() - ended if saves else 0
            with (folder / "metrics.jsonl").open("a") as file:
                print(json.dumps(line), file=file)


def main(folder: Path, config: str, workers: str, seq_len: int, every: int) -> None:
    least, _, most = workers.partition("-")
    ray.init()
    TorchTrainer(
        lambda: train(folder, config, seq_len, every),
        torch_config=TorchConfig(backend="gloo"),
        scaling_config=ray.train.ScalingConfig(
            num_workers=(int(least), int(most)) if most else int(least)
        ),
        run_config=ray.train.RunConfig(
            storage_path=str(folder),
            failure_config=ray.train.FailureConfig(max_failures=-1, controller_failure_limit=-1),
            checkpoint_config=ray.train.CheckpointConfig(num_to_keep=2),
        ),
    ).fit()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], sys.argv[3], int(sys.argv[4]), int(sys.argv[5]))
