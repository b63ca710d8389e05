"""Other people's measured runs, as the planner's speed model takes them.

The sweep is from Hugging Face's Ultra-Scale Playbook. Each published run names its source.
"""

import csv
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from orchestrator.config.catalogue import Catalogue
from orchestrator.planner.constants import Constants
from orchestrator.planner.hardware import Node, with_gpus
from orchestrator.planner.layouts import Array, Layouts
from orchestrator.planner.memory import Footprint
from orchestrator.planner.placement import Floor
from orchestrator.planner.shape import ModelShape, Workload
from orchestrator.planner.speed import Speed

Row = dict[str, str]
NODE = 8
RECOMPUTE = {"full": "full", "selective_op": "selective"}
"""Recomputing attention alone is what fused attention does anyway."""
OPERATIONS = {"model": (72, 12), "hardware (includes recompute)": (96, 16)}
"""For each weight-sized product and for the head, in Megatron-LM's count of a step's work."""


@dataclass(frozen=True)
class Runs:
    """Runs of one model on one kind of node."""

    source: str
    layouts: Layouts
    """The last axis runs over the runs, and the first over what was not published."""
    floor: Floor
    seconds: Array

    def predicted(self, constants: Constants) -> Array:
        return Speed(self.layouts, self.floor, constants).step().total.min(0)

    def ranking(self, constants: Constants) -> Array:
        """The planner's order: those that fit first, and then by speed."""
        too_full = Footprint(self.layouts, self.floor).fullness.min(0) > 1
        return np.lexsort((self.predicted(constants), too_full))


@cache
def _shape(*sizes: int, gated: bool, tied: bool) -> ModelShape:
    layers, width, heads, kv_heads, ffn, vocabulary = sizes
    columns = width + 2 * kv_heads * width // heads + (1 + gated) * ffn
    layer = width * (columns + width + ffn)
    parameters = layers * layer + (2 - tied) * width * vocabulary
    attention = frozenset({(heads, kv_heads)})
    return ModelShape(
        parameters, (layer,) * layers, width, vocabulary, attention, width // heads, columns, tied
    )


def _model(row: Row) -> ModelShape:
    sizes = (int(row[name]) for name in ("layers", "hidden", "heads", "kv_heads", "ffn", "vocab"))
    gated = row["model"].startswith(("llama", "nanotron"))
    return _shape(*sizes, gated=gated, tied=row.get("tied", "0" if gated else "1") == "1")


def node_of(gpu_type: str) -> Node:
    gpu = Catalogue()["a100_80" if gpu_type.startswith("A100") else "h100"]
    if "HBM2e" in gpu_type:  # torchtitan's report gives its bandwidth
        gpu = replace(gpu, memory_gb=96, memory_gb_s=2400)
    return with_gpus(Node("", "", NODE), gpu)


def _layouts(work: Workload, table: list[list[dict[str, Any]]]) -> Layouts:
    same = {"cp": 1, "ep": 1, "chunks": 1, "pp_schedule": "1f1b", "unit": NODE, "pp_inside": False}
    full = [[same | {"shard": run["dp"]} | run for run in runs] for runs in table]
    arrays: dict[str, Any] = {
        name: np.array([[run[name] for run in runs] for runs in full]) for name in full[0][0]
    }
    return Layouts(work, **arrays)


def sweep_fields(row: Row) -> dict[str, Any]:
    fields = {name: int(row[name]) for name in ("dp", "pp", "tp", "micro_batch")}
    rest = {"sequence_parallel": fields["tp"] > 1, "recompute": "none"}
    return fields | rest | {"zero": int(row["zero_stage"])}


def sweep_groups(path: Path) -> dict[tuple[str, int], list[Row]]:
    """By model and GPU count: at least ten rows, with TP inside a node."""
    groups = defaultdict(list)
    for row in csv.DictReader(path.read_text().splitlines()):
        if int(row["tp"]) <= NODE:
            groups[row["model"], int(row["gpus"])].append(row)
    return {key: rows for key, rows in sorted(groups.items()) if len(rows) >= 10}


def sweep_runs(rows: list[Row]) -> Runs:
    work = Workload(_model(rows[0]), global_batch=256, seq_len=4096)
    speeds = np.array([float(row["tokens_per_s_per_gpu"]) * int(row["gpus"]) for row in rows])
    # As the planner would, given these pins: in the better of its two placements.
    placed = [[sweep_fields(row) | {"pp_inside": b} for row in rows] for b in (False, True)]
    layouts = _layouts(work, placed)
    return Runs(rows[0]["gpus"], layouts, Floor.of(node_of("H100")), 256 * 4096 / speeds)


def published_runs(path: Path) -> list[Runs]:
    return list(map(_published, csv.DictReader(path.read_text().splitlines())))


def _published(row: Row) -> Runs:
    """Where a micro-batch or a schedule is not published, the run is taken to have the best."""
    work = Workload(_model(row), int(row["global_batch_seqs"]), int(row["seq"]))
    fields: dict[str, Any] = {name: int(row[name]) for name in ("dp", "pp", "tp", "cp")}
    fields["zero"] = int(row["zero_stage"] or 1)
    fields["sequence_parallel"] = row["sp"] != "0" and fields["tp"] > 1
    fields["recompute"] = RECOMPUTE.get(row["act_ckpt"], "none")
    sizes = [int(row["micro_batch"])] if row["micro_batch"] else [1, 2, 4]
    deep = 1 < fields["pp"] <= len(work.model.layers) // 2
    chunks = [int(row["vpp"])] if row["vpp"] else [1, 2][: 1 + deep]
    guesses = [[fields | {"micro_batch": s, "chunks": c}] for s, c in product(sizes, chunks)]
    floor = Floor.of(node_of(row["gpu_type"]))
    return Runs(row["source"], _layouts(work, guesses), floor, np.array([_seconds(row, work)]))


def _seconds(row: Row, work: Workload) -> float:
    tokens, gpus, model = work.global_batch * work.seq_len, int(row["gpus"]), work.model
    if row["iter_time_s"]:
        return float(row["iter_time_s"])
    if row["tokens_per_s_per_gpu"]:
        return tokens / gpus / float(row["tokens_per_s_per_gpu"])
    layers, head = OPERATIONS[row["tflops_kind"]]
    attention = 2 * len(model.layers) * model.width * work.seq_len
    each = layers / 12 * (sum(model.layers) + attention)
    each += layers / head * model.width * model.vocabulary
    return tokens * each / (gpus * float(row["tflops_per_gpu"]) * 1e12)
