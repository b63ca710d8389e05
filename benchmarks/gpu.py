"""The figures that need an H100: `python -m benchmarks.gpu`. It needs no Ray and no network.

With `--rehearse` the models are tiny and the GPU may be virtual, which only shows that it runs.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

import torch
import yaml
from transformers import AutoModelForCausalLM

from benchmarks.harness import print_table
from benchmarks.step_time import all_rows
from orchestrator.config.schema import StrategyConfig
from orchestrator.config.values import CONF
from orchestrator.control.workload import workload
from orchestrator.engine.job import Job
from orchestrator.engine.trainer import Requests, Trainer
from orchestrator.planner.choose import choose
from orchestrator.planner.hardware import described_nodes
from strategies.grid import Grid
from tests.support.ranks import on_ranks
from tests.support.runs import Run, random_rows

ROWS, WARM_UP, STEPS = 8, 2, 5
CASES: list[tuple[str, str, dict[str, Any]]] = [
    ("llama3_1b", "", {}),
    ("llama3_1b", ", compiled", {"train.compile": True}),
    ("llama3_3b", ", in 24 GiB", {"cluster.gpu_memory_gib": 24}),
]


def _timed(step: Callable[[], float]) -> tuple[float, float]:
    """The median seconds and the peak GiB. A step waits for the device, and gives its peak."""
    found = []
    for _ in range(WARM_UP + STEPS):
        started = time.perf_counter()
        found.append((step(), time.perf_counter() - started))
    return median(seconds for _, seconds in found[WARM_UP:]), found[-1][0]


def ours(grid: Grid, job: Job) -> tuple[float, float]:
    trainer = Trainer(job, grid)
    trainer.restore(None)
    return _timed(lambda: trainer.step(Requests())[0]["peak_memory_gib"])


def plain_loop(grid: Grid, job: Job) -> tuple[float, float]:
    """fp32 weights under autocast, a fused AdamW, and two rows at a time."""
    with grid.device:
        model = AutoModelForCausalLM.from_config(job.model, dtype=torch.float32)
    optimizer, ids = torch.optim.AdamW(model.parameters(), fused=True), all_rows(job, grid)

    def step() -> float:
        for rows in ids.split(2):
            with torch.autocast(grid.device.type, torch.bfloat16):
                loss = model(input_ids=rows, labels=rows, use_cache=False).loss
            (loss * len(rows) / len(ids)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()
        return torch.cuda.max_memory_allocated() / 2**30 if ids.is_cuda else 0.0

    return _timed(step)


def row(name: str, title: str, keys: dict[str, Any], seq_len: int) -> list[str]:
    shape = yaml.safe_load((CONF / f"model/{name}.yaml").read_text())["architecture"]
    keys = keys | {"model.path": None, "model.architecture": shape, "train.precision": "bf16"}
    keys |= {"data.seq_len": seq_len, "train.global_batch": ROWS, "train.steps": 1000}
    with tempfile.TemporaryDirectory() as folder:
        rows = random_rows([seq_len] * ROWS, shape["vocab_size"])
        run = Run.create(Path(folder), "", rows, keys)
        gpu = replace(run.job.config.cluster, gpu="h100", nodes=1, gpus_per_node=1)
        plan = choose(workload(run.job, run.model), described_nodes(gpu), StrategyConfig())
        seconds, peak = on_ranks(plan.layout, ours, run.job, timeout=900)[0]
        peer = None if gpu.gpu_memory_gib else on_ranks(plan.layout, plain_loop, run.job)[0][0]
    predicted = plan.estimate.memory["peak"] / 2**30
    return [
        name + title,
        f"{plan.layout}; micro-batch {plan.layout.micro_batch}",
        f"{plan.estimate.mfu(ROWS * seq_len / seconds):.1%}",
        f"{peer / seconds:.2f}" if peer else "",
        f"{peak:.1f}",
        f"{predicted / peak:.2f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true")
    rehearse = parser.parse_args().rehearse
    if not rehearse and not torch.cuda.is_available():
        parser.error("there is no GPU")
    header = ["Model", "Layout", "MFU", "Speed over a plain loop", "Peak, GiB", "Predicted over it"]
    rows = (row("tiny", *case[1:], 64) if rehearse else row(*case, 4096) for case in CASES)
    print_table(
        "A rehearsal" if rehearse else "On one H100, in bf16, at 4,096 tokens", header, rows
    )


if __name__ == "__main__":
    main()
