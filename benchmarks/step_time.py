"""Times a step beside plain torch and DeepSpeed: `python -m benchmarks.step_time [ddp zero1 ...]`.

The contenders of one kind run in the same processes and take turns, one step each, so that a drift
in the machine's speed affects them all alike. Every step has the same rows.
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
from benchmarks.harness import LARGE, llama_spec, print_table
from orchestrator.data.sequences import PackedDataset
from orchestrator.engine.trainer import ControlFlags, Trainer
from orchestrator.protocol.spec import TrainSpec
from strategies import Layout
from strategies.grid import ParallelDims
from tests.support.ranks import on_ranks
from tests.support.runs import layout

ROWS, SEQ_LEN, WARM_UP = 16, 128, 2
Peer = Callable[[TrainSpec, ParallelDims, Tensor], peers.Step]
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


def all_rows(spec: TrainSpec, grid: ParallelDims) -> Tensor:
    rows = PackedDataset(spec.tokens).batch(1, spec.config.train.global_batch, 0)
    return torch.from_numpy(np.stack([row.ids for row in rows])).long().to(grid.device)


def race(grid: ParallelDims, spec: TrainSpec, kind: str, rounds: int) -> dict[str, list[float]]:
    trainer, ids = Trainer(spec, grid), all_rows(spec, grid)
    trainer.restore(None)
    contenders: dict[str, peers.Step] = {"ours": lambda: trainer.step(ControlFlags())}
    contenders |= {name: peer(spec, grid, ids) for name, peer in RACES[kind][1].items()}
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(WARM_UP + rounds):
        for name, step in contenders.items():
            started = time.perf_counter()
            step()
            grid["world"].all_reduce(torch.zeros(1, device=grid.device)).item()
            seconds[name].append(time.perf_counter() - started)
    return {name: times[WARM_UP:] for name, times in seconds.items()}


def rows(spec: TrainSpec, kinds: list[str], rounds: int) -> Iterator[list[Any]]:
    for kind in kinds:
        seconds = on_ranks(RACES[kind][0], race, spec, kind, rounds, timeout=3600)[0]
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
    with llama_spec(LARGE, ROWS, SEQ_LEN) as spec:
        header = ["Ours", "Peer", "Ours, s", "Peer, s", "Our speed over the peer's (quartiles)"]
        print_table("Step time on 2 ranks in fp32", header, rows(spec, args.kinds, args.rounds))


if __name__ == "__main__":
    main()
