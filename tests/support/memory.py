"""Measures a step's peak memory on capped virtual GPUs."""

from dataclasses import replace

from orchestrator.commands.setup.workload import workload
from orchestrator.engine.trainer import ControlFlags, Trainer
from orchestrator.planner.estimate import Estimate
from orchestrator.planner.hardware import Node
from orchestrator.planner.placement import pools
from orchestrator.planner.stages import balance
from tests.support.ranks import on_ranks


def _peak(grid, spec):
    trainer = Trainer(spec, grid)
    trainer.restore(None)
    return trainer.step(ControlFlags())[0]["peak_memory_gib"]


def peaks(run, *layouts):
    """Returns each layout's peak in GiB, and checks it against the planner's estimate."""
    work, found = workload(run.spec, run.model), []
    for layout in layouts:
        layout = replace(layout, stages=balance(work.model, len(layout.stages)))
        found.append(on_ranks(layout, _peak, run.spec, cpu=True, shared=True)[0])
        estimate = Estimate(work, layout, pools([Node("", "", layout.gpus)])[0], layout.gpus)
        assert 0.97 <= estimate.memory["peak"] / 2**30 / found[-1] <= 1.1, layout
    return found
