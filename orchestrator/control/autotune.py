"""`autotune`: timing the planner's best few layouts on the real cluster."""

import uuid
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from orchestrator.cluster.connect import address_of, connect, embedded_nodes
from orchestrator.cluster.crew import Crew
from orchestrator.cluster.inventory import Inventory
from orchestrator.cluster.survey import Survey
from orchestrator.cluster.team import Team
from orchestrator.config.places import is_url
from orchestrator.config.schema import Config
from orchestrator.config.values import changed
from orchestrator.control import policy
from orchestrator.data import corpus
from orchestrator.engine.job import Job
from orchestrator.planner.choose import choose
from orchestrator.planner.estimate import Estimate
from orchestrator.planner.plan import overrides
from orchestrator.record.display import Display
from orchestrator.record.folder import RunFolder
from orchestrator.record.result import RunFailed
from strategies import Layout, UserError


@dataclass(frozen=True)
class Trial:
    layout: Layout
    predicted_seconds: float
    step_seconds: float | None = None
    """None if it failed."""
    peak_memory_gib: float | None = None
    failure: str | None = None

    @property
    def overrides(self) -> list[str]:
        return overrides(self.layout)

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"layout": self.layout.to_dict(), "overrides": self.overrides}


def autotune(config: Config, display: Display) -> list[Trial]:
    """The fastest first. Its files go in a folder of their own, which is removed again."""
    config = changed(config, {"checkpoint.dir": None})
    corpus.look_over(config.data)
    embedded = [] if address_of(config.cluster) else embedded_nodes(config.cluster)
    home = config.run.dir if config.run.dir and not is_url(config.run.dir) else "runs"
    scratch = Path(home, f".autotune-{uuid.uuid4().hex[:8]}")
    with RunFolder.open(str(scratch)) as folder:
        # These import torch, which takes seconds.
        from orchestrator.control.prepare import prepare, shared_paths
        from orchestrator.control.workload import workload
        from orchestrator.engine.model import find_model

        display.say("Preparing the data, starting workers and measuring the cluster.")
        model = find_model(config.model)
        job = prepare(config, model, folder)
        work = workload(job, model)
        if embedded:  # refused now, if it is to be
            choose(work, embedded, config.strategy)
        with connect(config.cluster), Crew(job) as crew:
            nodes = (
                Inventory(config, shared_paths(job), Survey(crew).measured, crew.parcels)
                .take()
                .nodes
            )
            kinds = dict.fromkeys(f"A node of {n.gpus} × {n.gpu}: {n.links}" for n in nodes)
            display.say("\n".join(kinds), "Cluster")
            plan = choose(work, nodes, config.strategy, config.autotune.layouts - 1)
            trials = [_try(job, crew, one, display) for one in (plan.estimate, *plan.runners_up)]
    if all(trial.failure for trial in trials):
        raise RunFailed(f"No layout could be timed. The first failed so: {trials[0].failure}")
    return sorted(trials, key=lambda trial: trial.step_seconds or float("inf"))


def _try(job: Job, crew: Crew, estimate: Estimate, display: Display) -> Trial:
    from orchestrator.engine.probe import time_steps

    layout = estimate.layout
    display.say(f"{layout}, micro-batch {layout.micro_batch}", "Timing")
    config = policy.with_precision(job.config, estimate.nodes)
    job = replace(job, config=config, kernels=estimate.work.kernels)
    trial = Trial(layout, estimate.step_seconds)
    failure, result = crew.staff(estimate.nodes), None
    if not failure:
        team = Team(crew, layout, estimate.nodes, job.config.elastic.hang_timeout_s)
        ending = team.call(time_steps, job, job.config.autotune.steps)
        failure, result = ending.failure, ending.result
    if failure and failure.cause == "bad_request":
        raise UserError(failure.detail)
    if failure or not result:
        return replace(trial, failure=failure.detail if failure else "It gave no result.")
    seconds, peak = result
    return replace(trial, step_seconds=seconds, peak_memory_gib=peak)
