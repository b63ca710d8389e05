"""The time of a step beside the bare tools: `python -m benchmarks.step_time [ddp zero1 ...]`.

The contenders of one kind live in the same processes and take turns, a step each, so that the
machine's mood falls on all alike. Every step has the same rows.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median, quantiles
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks import peers
from benchmarks.harness import LARGE, llama_job, print_table
from orchestrator.data.sequences import Sequences
from orchestrator.engine.job import Job
from orchestrator.engine.trainer import Requests, Trainer
from strategies import Layout
from strategies.grid import Grid
from tests.support.ranks import on_ranks
from tests.support.runs import layout

ROWS, SEQ_LEN, WARM_UP = 16, 128, 2
Peer = Callable[[Job, Grid, Tensor], peers.Step]
_layout = partial(layout, LARGE["num_hidden_layers"])
RACES: dict[str, tuple[Layout, dict[str, Peer]]] = {
    "ddp": (
        _layout(dp=2, micro_batch=ROWS // 2),
        {"bare DDP": partial(peers.bare_replicas, zero=0)},
    ),
    **{
        f"zero{zero}": (
            _layout(dp=2, zero=zero, micro_batch=ROWS // 2),
            {
                "bare FSDP2": partial(peers.bare_replicas, zero=zero),
                "DeepSpeed": partial(peers.deepspeed_replicas, zero=zero),
            },
        )
        for zero in (1, 2, 3)
    },
    "tp": (_layout(tp=2, micro_batch=ROWS), {"stock DTensor styles": peers.stock_tensor_parallel}),
    "pp": (
        _layout(pp=2, micro_batch=peers.PIPELINE_MICRO_BATCH),
        {"bare torch pipelining": peers.bare_pipeline},
    ),
}


def all_rows(job: Job, grid: Grid) -> Tensor:
    rows = Sequences(job.tokens).batch(1, job.config.train.global_batch, 0)
    return torch.from_numpy(np.stack([row.ids for row in rows])).long().to(grid.device)


def race(grid: Grid, job: Job, kind: str, rounds: int) -> dict[str, list[float]]:
    trainer, ids = Trainer(job, grid), all_rows(job, grid)
    trainer.restore(None)
    contenders: dict[str, peers.Step] = {"ours": lambda: trainer.step(Requests())}
    contenders |= {name: peer(job, grid, ids) for name, peer in RACES[kind][1].items()}
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(WARM_UP + rounds):
        for name, step in contenders.items():
            started = time.perf_counter()
            step()
            grid["world"].all_reduce(torch.zeros(1, device=grid.device)).item()
            seconds[name].append(time.perf_counter() - started)
    return {name: times[WARM_UP:] for name, times in seconds.items()}


def rows(job: Job, kinds: list[str], rounds: int) -> Iterator[list[Any]]:
    for kind in kinds:
        seconds = on_ranks(RACES[kind][0], race, job, kind, rounds, timeout=3600)[0]
        ours = seconds.pop("ours")
        for peer, theirs in seconds.items():
            low, middle, high = quantiles(b / a for a, b in zip(ours, theirs, strict=True))
            times = (f"{median(who):.2f}" for who in (ours, theirs))
            yield [f"`{kind}`", peer, *times, f"{middle:.2f} ({low:.2f} to {high:.2f})"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=list(RACES))
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    with llama_job(LARGE, ROWS, SEQ_LEN) as job:
        header = ["Ours", "Peer", "Ours, s", "Peer, s", "Our speed over the peer's (quartiles)"]
        print_table("Step time on 2 ranks in fp32", header, rows(job, args.kinds, args.rounds))


if __name__ == "__main__":
    main()
