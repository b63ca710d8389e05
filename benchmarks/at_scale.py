"""Simulates the goodput of large clusters: `python -m benchmarks.at_scale TRACE.csv`.

The planner and the scaling policy are the real ones. Steps take as long as the planner predicts,
and all other costs are assumed. The baseline is a trainer that gets the same layouts, but restarts
from a checkpoint whenever the cluster changes, and saves at Young's optimal interval.
"""

import argparse
import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import accumulate, pairwise
from pathlib import Path

from benchmarks.harness import print_table
from benchmarks.spot_trace import Change, losses, read_trace
from orchestrator import load_config
from orchestrator.commands.setup.workload import preview
from orchestrator.controller import replan
from orchestrator.model.loading import find_config
from orchestrator.planner.hardware import described_nodes
from orchestrator.planner.plan import Plan

DAYS, INTERRUPTIONS = 54, 466
"""The Llama 3 paper reports this many interruptions in this many days, on 16,384 GPUs."""
REPAIR_SECONDS = 4 * 3600
SILENT_SHARE, HANG_SECONDS = 0.25, 30
"""This share of the faults are hangs, which take this long to detect."""


@dataclass(frozen=True)
class Costs:
    resuming: float
    """The seconds from a detected fault, or from a pause, to the next step."""
    warming: float
    """The seconds that a new node takes to warm up, while the run continues."""
    saving: float
    """The seconds for which a snapshot or a checkpoint stalls training."""
    share: float | None = None
    """The share of the time that goes to saving. With None, Young's interval is used."""


CONTENDERS = {
    "Ours": Costs(resuming=30, warming=60, saving=0.5, share=0.02),
    "Restarting": Costs(resuming=180, warming=0, saving=5),
}


def planner(keys: list[str]) -> Callable[[int], Plan]:
    """Returns a function that gives the plan for a number of identical nodes."""
    config = load_config(keys)
    work, nodes = preview(config, find_config(config.model))[0], described_nodes(config.cluster)
    first = replan.replan(work, nodes, config.strategy, config.elastic).layout
    return cache(lambda n: replan.replan(work, nodes[:n], config.strategy, config.elastic, first))


def simulate(plan_on: Callable[[int], Plan], changes: list[Change], costs: Costs) -> list[str]:
    draw, end = random.Random(0), changes[-1].seconds
    young = math.sqrt(2 * costs.saving * end / len(losses(changes)))
    interval = costs.saving / costs.share if costs.share else young
    plan, since, useful, steps, resizes = plan_on(changes[0].nodes), 0.0, 0.0, 0.0, 0

    def end_plan(at: float, *, keeps_all: bool) -> None:
        """Counts the current plan's work. After a fault, the work since the last save is lost."""
        nonlocal useful, steps
        step, trained = plan.estimate.step_seconds, max(at - since, 0)
        period = math.ceil(interval / step) * step
        kept = trained if keeps_all else trained - trained % (period + costs.saving)
        kept *= period / (period + costs.saving)
        useful, steps = useful + kept, steps + kept / step

    for (old, new), then in zip(pairwise(changes), changes[2:], strict=False):
        used = len({node.id for node in plan.nodes})
        lost = draw.sample(range(old.nodes), max(old.nodes - new.nodes, 0))
        is_silent, warm = draw.random() < SILENT_SHARE, new.seconds + costs.warming
        if any(node < used for node in lost):
            end_plan(new.seconds, keeps_all=False)
            since = new.seconds + HANG_SECONDS * is_silent + costs.resuming
            plan = plan_on(new.nodes)
        elif warm < then.seconds and replan.is_worth_a_resize(plan_on(new.nodes), plan):
            end_plan(warm, keeps_all=True)
            plan, since, resizes = plan_on(new.nodes), warm + costs.resuming, resizes + 1
    end_plan(end, keeps_all=True)
    best = sum(
        (b.seconds - a.seconds) / plan_on(a.nodes).estimate.step_seconds
        for a, b in pairwise(changes)
    )
    return [f"{len(losses(changes))}", f"{resizes}", f"{useful / end:.1%}", f"{steps / best:.1%}"]


def llama3_faults(nodes: int) -> list[Change]:
    """Returns a trace in which each fault removes a node at a random time, until its repair."""
    draw, end = random.Random(0), DAYS * 86400
    faults = [draw.uniform(0, end) for _ in range(INTERRUPTIONS)]
    moves = sorted([(at, -1) for at in faults] + [(at + REPAIR_SECONDS, 1) for at in faults])
    counts = accumulate((move for _, move in moves), initial=nodes)
    changes = map(Change, (0, *(at for at, _ in moves)), counts)
    return [*(change for change in changes if change.seconds < end), Change(end, nodes)]


def rows(trace: Path) -> Iterator[list[str]]:
    spot = ["model=llama3_1b", "cluster.gpu=v100", "cluster.nodes=32", "cluster.gpus_per_node=1"]
    spot += ["cluster.network_gbps=10", "train.global_batch=512", "data.seq_len=2048"]
    large = ["model=llama3_405b", "cluster.gpu=h100", "cluster.nodes=2048"]
    large += ["train.global_batch=2048", "data.seq_len=8192"]
    for name, keys, changes in (
        ("The spot trace", spot, read_trace(trace)),
        ("16,384 GPUs", large, llama3_faults(2048)),
    ):
        plan_on = planner(keys)
        for who, costs in CONTENDERS.items():
            yield [name, who, *simulate(plan_on, changes, costs)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    header = ["Cluster", "", "Losses", "Growths", "Goodput", "Of the steps with free changes"]
    print_table("Simulated", header, rows(parser.parse_args().trace))


if __name__ == "__main__":
    main()
