"""The time of a step beside torch's bare tools: `python -m benchmarks.step_time`.

All contenders live in the same processes and take turns, a step each, so that the machine's mood
falls on all alike. Every step has the same rows, a global clip and a fused AdamW.
"""

import argparse
import time
from collections.abc import Callable
from dataclasses import replace
from statistics import median, quantiles
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from transformers import AutoModelForCausalLM

from benchmarks.harness import LARGE, llama_job, print_table
from orchestrator.data.sequences import Sequences
from orchestrator.engine.job import Job
from orchestrator.engine.trainer import Requests, Trainer
from strategies import Layout
from strategies.grid import Grid
from tests.support.ranks import on_ranks

ROWS, SEQ_LEN, PIPELINE_MICRO_BATCH, WARM_UP = 16, 128, 2, 2
Step = Callable[[], object]
PEERS = {"ddp": "bare DDP", "zero1": "bare FSDP2", "pp": "bare torch pipelining"}


def ours(job: Job, grid: Grid, layout: Layout) -> Step:
    trainer = Trainer(job, Grid.form(layout, grid.device))
    trainer.restore(None)
    return lambda: trainer.step(Requests())


def _loss(logits: Tensor, ids: Tensor) -> Tensor:
    return nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())


def bare_replicas(job: Job, grid: Grid, ids: Tensor, *, sharded: bool) -> Step:
    model = AutoModelForCausalLM.from_config(job.model).to(grid.device)
    if sharded:
        for unit in [*model.model.layers, model]:
            fully_shard(unit, reshard_after_forward=False)
    else:
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)
    own = ids.chunk(grid.layout.gpus)[grid.rank]

    def step() -> None:
        _loss(model(input_ids=own, use_cache=False).logits, own).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


class _Half(nn.Module):
    """One of two stages of a Llama, cut by hand."""

    def __init__(self, job: Job, *, first: bool) -> None:
        super().__init__()
        model = AutoModelForCausalLM.from_config(job.model)
        half = len(model.model.layers) // 2
        self.body = model.model
        self.body.layers = self.body.layers[:half] if first else self.body.layers[half:]
        self.head = nn.Identity() if first else model.lm_head
        setattr(self.body, "norm" if first else "embed_tokens", nn.Identity())

    def forward(self, inputs: Tensor) -> Tensor:
        hidden = self.body(inputs_embeds=self.body.embed_tokens(inputs), use_cache=False)[0]
        return self.head(hidden)


def bare_pipeline(job: Job, grid: Grid, ids: Tensor) -> Step:
    half = _Half(job, first=grid.rank == 0).to(grid.device)
    stage = PipelineStage(half, grid.rank, 2, grid.device)
    schedule = Schedule1F1B(stage, len(ids) // PIPELINE_MICRO_BATCH, _loss)
    optimizer = torch.optim.AdamW(half.parameters(), lr=1e-3, fused=True)

    def step() -> None:
        schedule.step(*[ids][grid.rank :], target=ids, return_outputs=False)
        squared = nn.utils.get_total_norm([p.grad for p in half.parameters() if p.grad is not None])
        dist.all_reduce(squared.square_())
        nn.utils.clip_grads_with_norm_(half.parameters(), 1.0, squared.sqrt())
        optimizer.step()
        optimizer.zero_grad()

    return step


def all_rows(job: Job, grid: Grid) -> Tensor:
    rows = Sequences(job.tokens).batch(1, job.config.train.global_batch, 0)
    return torch.from_numpy(np.stack([row.ids for row in rows])).long().to(grid.device)


def race(grid: Grid, job: Job, rounds: int) -> dict[str, list[float]]:
    ids = all_rows(job, grid)
    pipeline = Layout(pp=2, stages=(3, 3), micro_batch=PIPELINE_MICRO_BATCH)
    contenders = {
        "ddp": ours(job, grid, grid.layout),
        PEERS["ddp"]: bare_replicas(job, grid, ids, sharded=False),
        "zero1": ours(job, grid, replace(grid.layout, zero=1, shard=2)),
        PEERS["zero1"]: bare_replicas(job, grid, ids, sharded=True),
        "pp": ours(job, grid, pipeline),
        PEERS["pp"]: bare_pipeline(job, grid, ids),
    }
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(WARM_UP + rounds):
        for name, step in contenders.items():
            started = time.perf_counter()
            step()
            grid["world"].all_reduce(torch.zeros(1, device=grid.device)).item()
            seconds[name].append(time.perf_counter() - started)
    return {name: times[WARM_UP:] for name, times in seconds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    with llama_job(LARGE, ROWS, SEQ_LEN) as job:
        layout = Layout(dp=2, micro_batch=ROWS // 2, stages=(6,))
        seconds = on_ranks(layout, race, job, parser.parse_args().rounds, timeout=3600)[0]

    def row(name: str, peer: str) -> list[Any]:
        ratios = [theirs / own for own, theirs in zip(seconds[name], seconds[peer], strict=True)]
        low, middle, high = quantiles(ratios)
        times = (f"{median(seconds[who]):.2f}" for who in (name, peer))
        return [f"`{name}`", peer, *times, f"{middle:.2f} ({low:.2f} to {high:.2f})"]

    print_table(
        "Step time on 2 ranks in fp32",
        ["Ours", "Peer", "Ours, s", "Peer, s", "Our speed over the peer's (quartiles)"],
        [row(*pair) for pair in [*PEERS.items(), ("zero1", PEERS["ddp"])]],
    )


if __name__ == "__main__":
    main()
