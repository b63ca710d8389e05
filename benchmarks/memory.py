"""Measures the memory that each technique saves: `python -m benchmarks.memory`.

A virtual GPU's memory is the total size of its live tensors, as under `cluster.gpu_memory_gib`.
Each figure is the peak of the second step, on the rank that uses the most.
"""

import argparse
from collections.abc import Iterator
from typing import Any

import psutil

from benchmarks.harness import LARGE, llama_spec, print_table
from benchmarks.peers import PIPELINE_MICRO_BATCH, bare_pipeline
from benchmarks.step_time import all_rows
from orchestrator.engine.memory import memory_tracker_for
from orchestrator.engine.trainer import ControlFlags, Trainer
from orchestrator.protocol.spec import TrainSpec
from strategies import Layout
from strategies.grid import ParallelDims
from tests.support.ranks import on_ranks
from tests.support.runs import layout

NO_REAL_LIMIT_GIB = 1000
DEEP = LARGE | {"hidden_size": 192, "intermediate_size": 512, "num_hidden_layers": 24}
WIDE = LARGE | {"hidden_size": 768, "intermediate_size": 2048, "num_hidden_layers": 12}
LONG = LARGE | {"hidden_size": 128, "intermediate_size": 344, "num_attention_heads": 4}
OFFLOADS = [(1, "cpu"), (2, "cpu"), (3, "cpu"), (3, "disk")]
MIB = 2**20


def _measure(grid: ParallelDims, spec: TrainSpec) -> dict[str, float]:
    process = psutil.Process()
    resident = process.memory_info().rss
    trainer = Trainer(spec, grid)
    trainer.restore(None)
    trainer.step(ControlFlags())
    peak = trainer.step(ControlFlags())[0]["peak_memory_gib"] * 2**30
    return {"peak": peak, "resident": process.memory_info().rss - resident}


def measure(spec: TrainSpec, how: Layout) -> dict[str, float]:
    return on_ranks(how, _measure, spec, timeout=3600)[0]


def state() -> Iterator[list[Any]]:
    """Measures parameters and optimizer state, with rows so short that activations hardly count."""
    settings = {"cluster__gpu_memory_gib": NO_REAL_LIMIT_GIB, "train__precision": "bf16"}
    with llama_spec(DEEP, 8, 2, **settings) as spec:
        width, layers = DEEP["hidden_size"], DEEP["num_hidden_layers"]
        layer = width * (4 * width + 3 * DEEP["intermediate_size"] + 2)
        for pp in (1, 2):
            own = (layer * layers + 2 * width * DEEP["vocab_size"]) / pp
            for zero, offload in [*((zero, "none") for zero in range(4)), *OFFLOADS]:
                how = layout(layers, dp=4, pp=pp, zero=zero, offload=offload, micro_batch=1)
                yield [pp, zero, offload, f"{measure(spec, how)['peak'] / own:.2f}"]


def activations() -> Iterator[list[Any]]:
    """Measures activations as the peak with one long row, minus the peak with a row of 4 tokens."""
    tp = {"tp": 2}
    cases: list[tuple[str, dict[str, Any], dict[str, Any]]] = [
        ("TP 2", tp, {}),
        ("TP 2 with SP", tp | {"sequence_parallel": True}, tp),
        ("CP 2", {"cp": 2}, {}),
        ("CP 4", {"cp": 4}, {}),
        ("Selective recompute", {"recompute": "selective"}, {}),
        ("Full recompute", {"recompute": "full"}, {}),
    ]
    cap = {"cluster__gpu_memory_gib": NO_REAL_LIMIT_GIB}
    with llama_spec(LONG, 1, 2048, **cap) as long, llama_spec(LONG, 1, 4, **cap) as short:
        found: dict[str, float] = {}
        for name, fields, peer in [("No split", {}, {}), *cases]:
            how = layout(LONG["num_hidden_layers"], **fields)
            found[str(fields)] = measure(long, how)["peak"] - measure(short, how)["peak"]
            share = found[str(fields)] / found[str(peer)]
            whole = "TP 2" if peer else "no split"
            yield [name, f"{found[str(fields)] / MIB:.1f}", f"{share:.2f} of {whole}"]


def host() -> Iterator[list[Any]]:
    with llama_spec(WIDE, 1, 16) as spec:
        kept = {
            offload: measure(spec, layout(12, zero=3, offload=offload))["resident"]
            for offload in ("cpu", "disk")
        }
    for offload, resident in kept.items():
        yield [offload, f"{resident / MIB:.0f}", f"{resident / kept['cpu']:.2f}"]


def _bare_pipeline_peak(grid: ParallelDims, spec: TrainSpec) -> float:
    tracker = memory_tracker_for(grid.device, NO_REAL_LIMIT_GIB)
    with tracker.counting():
        step = bare_pipeline(spec, grid, all_rows(spec, grid))
        step()
        tracker.take_peak()
        step()
    return tracker.take_peak()


def pipelines() -> Iterator[list[Any]]:
    how = layout(6, pp=2, micro_batch=PIPELINE_MICRO_BATCH)
    for micro_batches in (4, 32, 128):
        rows = micro_batches * PIPELINE_MICRO_BATCH
        with llama_spec(LONG, rows, 128, cluster__gpu_memory_gib=NO_REAL_LIMIT_GIB) as spec:
            ours = measure(spec, how)["peak"]
            theirs = max(on_ranks(how, _bare_pipeline_peak, spec, timeout=3600))
        yield [micro_batches, f"{ours / MIB:.1f}", f"{theirs / MIB:.1f}", f"{ours / theirs:.2f}"]


TABLES = {
    "state": (
        "Bytes for each parameter of a stage, at DP 4 in bf16",
        ["PP", "ZeRO", "Offload", "Bytes"],
        state,
    ),
    "activations": (
        "Activations of 2,048 tokens, in fp32",
        ["Layout", "MiB", "Share"],
        activations,
    ),
    "host": ("Resident host memory after a step", ["Offload", "MiB", "Share"], host),
    "pipelines": (
        "Peak of a 1F1B pipeline of 2 stages, in fp32",
        ["Micro-batches", "Ours, MiB", "Bare torch pipelining, MiB", "Ratio"],
        pipelines,
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=TABLES)
    only = parser.parse_args().only
    for title, header, rows in [TABLES[only]] if only else TABLES.values():
        print_table(title, header, rows())


if __name__ == "__main__":
    main()
